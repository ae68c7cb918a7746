"""Draws points as an evaluation does. It bounds the harm that a misleading guide can do."""

import numpy as np

from pytest_policyeval.arrays.trees import Array
from pytest_policyeval.search.space import Space


class Uniform:
    """Every point is equally likely."""

    is_ready = True

    def __init__(self, space: Space, rng: np.random.Generator) -> None:
        self._size = len(space.conditions)
        self._rng = rng

    def ask(self, count: int) -> Array:
        return self._rng.random((count, self._size))

    def tell(self, points: Array, scores: Array) -> None:
        """Learn nothing."""
