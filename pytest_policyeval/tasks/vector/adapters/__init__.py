"""One `VectorAdapter` for each contract of vector environment. `known.py` lists them."""
