"""A server's answers in one batch, which can stand in for it while its `observe` and `act` are checked."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pytest_policyeval.arrays.trees import Array, Mask, Tree, map_leaves, row_bytes
from pytest_policyeval.policies.calling.protocol import RowPolicy


class _Call(NamedTuple):
    # One for each row's observation.
    checksums: Array
    actions: Tree


class AnswerLog(RowPolicy):
    """A policy that repeats the logged actions. A row whose observation is not the logged one gets other actions."""

    def __init__(self) -> None:
        self._calls: list[_Call] = []

    def add(self, observation: Tree, live: Mask, actions: Tree) -> None:
        self._calls.append(_Call(_checksums(observation, live), map_leaves(np.array, actions)))

    def reset(self, seeds: Sequence[int]) -> None:
        self._remaining = iter(self._calls)

    def act_on(self, observation: Tree, live: Mask) -> Tree:
        logged = next(self._remaining)
        changed = _checksums(observation, live) != logged.checksums

        def answer(leaf: Array) -> Array:
            actions = leaf.copy()
            # Zero and one are actions of almost any task.
            actions[changed] = leaf[changed] <= 0
            return actions

        return map_leaves(answer, logged.actions)


def _checksums(observation: Tree, live: Mask) -> Array:
    checksums = np.zeros(len(live), np.uint32)
    for row in np.flatnonzero(live).tolist():
        checksums[row] = zlib.crc32(row_bytes(observation, row))
    return checksums
