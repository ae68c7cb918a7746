"""These modules find writes to a MuJoCo model that the physics ignores."""
