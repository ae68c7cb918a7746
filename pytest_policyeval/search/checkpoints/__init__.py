"""Chooses among the checkpoints of a training run: the best one, or the first that got worse."""
