"""The loader of LeRobot's checkpoint folders, with its checks and its conversion of observations."""
