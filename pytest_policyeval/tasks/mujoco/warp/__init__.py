"""The engine that runs a `MujocoTask` on MuJoCo Warp."""
