"""The kinds of task, and the simulations that run them.

A task only describes episodes. Each kind has a folder, whose `kind.py` says how to simulate it,
and a line in `open.KINDS`. The rollout loop sees only what is in `protocol.py`.
"""
