"""`TensorTask`, which runs one vector environment for the whole batch."""
