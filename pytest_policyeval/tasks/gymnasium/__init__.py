"""`GymTask`: one Gymnasium environment for each episode."""
