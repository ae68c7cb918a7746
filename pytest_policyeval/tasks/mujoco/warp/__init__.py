"""This engine runs a `MujocoTask` on a torch device, with MuJoCo Warp."""
