"""`Evaluation`, `Suite` and their `require_*` methods."""
