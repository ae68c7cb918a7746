"""Pure functions of trajectories."""
