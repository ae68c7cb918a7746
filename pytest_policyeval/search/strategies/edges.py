"""Draws points at which several conditions are at an end of their range, where most policies fail first."""

import numpy as np

from pytest_policyeval.arrays.trees import Array
from pytest_policyeval.search.space import Space


class Edges:
    """Draws uniformly, and then moves each number to its nearer end with a chance of one half."""

    is_ready = True

    def __init__(self, space: Space, rng: np.random.Generator) -> None:
        self._has_ends = space.choice_counts == 0
        self._rng = rng

    def ask(self, count: int) -> Array:
        points = self._rng.random((count, len(self._has_ends)))
        moves = (self._rng.random(points.shape) < 0.5) & self._has_ends
        return np.where(moves, points.round(), points)

    def tell(self, points: Array, scores: Array) -> None:
        """Learn nothing."""
