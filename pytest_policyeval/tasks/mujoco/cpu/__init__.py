"""The engine that runs a `MujocoTask` on `mujoco.batch`."""
