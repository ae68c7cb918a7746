"""The code that finds, resets and restores the state inside a user's policy."""
