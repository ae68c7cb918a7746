"""Finding, resetting and restoring the state inside a user's policy."""
