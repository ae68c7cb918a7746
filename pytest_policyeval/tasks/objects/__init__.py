"""Walking and copying the user's objects."""
