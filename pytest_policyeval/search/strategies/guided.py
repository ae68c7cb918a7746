"""Draws points near those that came closest to failing. This is the cross-entropy method."""

import numpy as np

from pytest_policyeval.arrays.trees import Array
from pytest_policyeval.search.space import Space

_ELITE_SHARE = 0.1
# As a share of a range. It keeps the draws from collapsing onto one point.
_LEAST_DEVIATION = 0.015
# The chance that a choice is drawn afresh, and not from the elite.
_FRESH_CHOICE = 0.1


class Guided:
    """Fits each condition, on its own, to the tenth of the last round with the lowest scores."""

    def __init__(self, space: Space, rng: np.random.Generator) -> None:
        self._is_choice = space.choice_counts > 0
        self._rng = rng
        self._elite: Array = np.empty((0, len(self._is_choice)))

    @property
    def is_ready(self) -> bool:
        return len(self._elite) > 0

    def ask(self, count: int) -> Array:
        elite, rng = self._elite, self._rng
        shape = (count, elite.shape[1])
        deviations = np.maximum(elite.std(axis=0), _LEAST_DEVIATION)
        numbers = rng.normal(elite.mean(axis=0), deviations, shape).clip(0, 1)
        # A choice's values have no order, so they have no mean.
        choices = np.take_along_axis(elite, rng.integers(len(elite), size=shape), axis=0)
        choices = np.where(rng.random(shape) < _FRESH_CHOICE, rng.random(shape), choices)
        return np.where(self._is_choice, choices, numbers)

    def tell(self, points: Array, scores: Array) -> None:
        scored = np.flatnonzero(~np.isnan(scores))
        lowest_first = scored[np.argsort(scores[scored], kind="stable")]
        elite = lowest_first[: round(_ELITE_SHARE * len(points))]
        # Where the guide is flat, the worst score says nothing about where to look.
        self._elite = points[elite[scores[elite] < scores[scored].max(initial=-np.inf)]]
