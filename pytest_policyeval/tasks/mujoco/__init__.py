"""`MujocoTask`, which is written against batched MuJoCo fields.

The modules here work on any engine. `cpu/` and `warp/` build on them, and `kind.py` chooses one.
"""
