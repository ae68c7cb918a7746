"""These modules walk and copy the user's objects."""
