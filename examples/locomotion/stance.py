import numpy as np

# Radians for each joint. Each leg's first joint rolls it outwards.
OUTWARDS = np.array([[0.1, 0, 0], [-0.1, 0, 0], [0.1, 0, 0], [-0.1, 0, 0]]).ravel()


def wider(action):
    return action + OUTWARDS
