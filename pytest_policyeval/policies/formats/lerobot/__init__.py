"""LeRobot's checkpoint folders."""
