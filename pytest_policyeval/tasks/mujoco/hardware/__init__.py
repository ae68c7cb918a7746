"""What `hardware=True` reads at every substep belongs here: contact forces, torques and work."""
