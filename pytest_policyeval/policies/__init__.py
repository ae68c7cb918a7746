"""References to checkpoints, their loaders, and the driver that calls a policy."""
