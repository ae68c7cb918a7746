"""A loader for each checkpoint format. `registry.py` lists them."""
