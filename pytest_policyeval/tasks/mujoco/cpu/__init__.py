"""This engine runs a `MujocoTask` on the CPU, with `mujoco.batch`."""
