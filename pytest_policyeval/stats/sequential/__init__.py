"""Tests that may stop after any episode, or after any round of a suite."""
