"""This package is the `policyeval` command, with one module for each subcommand."""
