"""The pytest side: options, collection, fixtures, the xdist link and exit codes."""
