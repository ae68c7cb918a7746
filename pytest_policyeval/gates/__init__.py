"""`Evaluation` and `Suite`, and the gates behind their `require_*` methods."""
