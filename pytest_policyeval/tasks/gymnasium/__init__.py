"""`GymTask`, which runs one Gymnasium environment for each episode."""
