"""The results of pinned cases."""
