"""Readers for archives, pickles, YAML and state dicts, which run no code from a file unless it is trusted."""
