"""Pinned cases, and the file in which users keep them."""
