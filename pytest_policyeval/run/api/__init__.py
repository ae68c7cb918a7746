"""`evaluate()`: a run without pytest."""
