"""Reports are views of one finished run, for the terminal and for the results folder.

To add a file to the results folder, write a module with a function from a `RunSummary` to text,
and add a line to `REPORTS` in write.py.
"""
