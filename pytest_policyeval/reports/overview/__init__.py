"""This package writes what the terminal shows in place of each report of a large run."""
