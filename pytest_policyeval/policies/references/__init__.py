"""What a reference such as `runs/hopper:best` names."""
