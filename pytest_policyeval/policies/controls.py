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

    def __init__(self, space: ActionSpace) -> None:
        self._space = space

    def reset(self, seeds: Sequence[int]) -> None:
        # The spawn key keeps these draws apart from those that placed the episode.
        self._streams = [np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(2,))) for seed in seeds]

    def act_on(self, observation: Tree, live: Mask) -> Tree:
        return gather(live, lambda row: self._space.sample(self._streams[row]))
