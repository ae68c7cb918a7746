"""Reading archives, pickles, YAML and state dicts without running their code."""
