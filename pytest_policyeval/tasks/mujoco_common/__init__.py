"""The warnings, poses and rendering of any task with a MuJoCo model belong here."""
