"""This package holds the plain data that crosses layers and processes.

It needs only the standard library.
"""
