"""Tests that compare two checkpoints on the same episodes."""
