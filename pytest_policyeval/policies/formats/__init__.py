"""A loader for each checkpoint format. A new format is one module here and one line in `known_formats.py`."""
