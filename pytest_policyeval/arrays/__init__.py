"""Trees of arrays, action spaces, devices and seeding, which tasks and policies share."""
