"""`TensorTask`: one vector environment for the whole batch."""
