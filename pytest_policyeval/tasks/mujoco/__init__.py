"""`MujocoTask`: a task written against batched MuJoCo fields."""
