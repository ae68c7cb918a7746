"""The array trees, action spaces, devices and seeding that tasks and policies share belong here."""
