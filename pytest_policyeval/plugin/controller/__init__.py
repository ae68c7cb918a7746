"""The process that the user started: its hooks, its progress line and its exit code."""
