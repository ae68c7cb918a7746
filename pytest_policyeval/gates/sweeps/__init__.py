"""What `Evaluation.sweep` returns, and the gates on it."""
