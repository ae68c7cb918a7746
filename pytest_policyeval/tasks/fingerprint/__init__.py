"""Hashes of a task's code, settings and model, which stamps compare."""
