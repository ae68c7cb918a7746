"""Finished batches, kept on disk under a key of everything that made them. When in doubt, it misses."""
