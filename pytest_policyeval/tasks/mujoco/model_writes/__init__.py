"""Notices for writes to a MuJoCo model that the physics ignores."""
