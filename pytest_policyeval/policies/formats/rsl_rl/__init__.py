"""rsl_rl's checkpoints."""
