"""`noop` and `random`: the policies that any other should beat."""

from collections.abc import Sequence

import numpy as np

from ..tasks.actions import ActionSpace
from ..tasks.trees import Mask, Tree, stack
from .per_episode import RowPolicy, gather


class Noop(RowPolicy):
    samples = True

    def __init__(self, space: ActionSpace) -> None:
        self._zero = space.zero()

    def reset(self, seeds: Sequence[int]) -> None:
        self._action = stack([self._zero] * len(seeds))

    def act_on(self, observation: Tree, live: Mask) -> Tree:
        return self._action


class Random(RowPolicy):
    samples = True

    def __init__(self, space: ActionSpace, adversary: bool = False) -> None:
        self._space = space
        # Keeps these draws apart from those that placed the episode, and an adversary's from a policy's.
        self._key = (3,) if adversary else (2,)

    def reset(self, seeds: Sequence[int]) -> None:
        self._streams = [np.random.default_rng(np.random.SeedSequence(seed, spawn_key=self._key)) for seed in seeds]

    def act_on(self, observation: Tree, live: Mask) -> Tree:
        return gather(live, lambda row: self._space.sample(self._streams[row]))
