"""The loader of rsl_rl's checkpoints, which rebuilds the actor in plain torch."""
