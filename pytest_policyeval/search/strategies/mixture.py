"""Shares each round among the other strategies."""

import math

import numpy as np

from pytest_policyeval.arrays.trees import Array
from pytest_policyeval.search.space import Space

from .edges import Edges
from .guided import Guided
from .protocol import Strategy
from .uniform import Uniform


class Mixture:
    """Mixes uniform, edge and guided draws.

    At least a quarter of a round is uniform, so it needs at most about four times the episodes of uniform draws alone.
    """

    is_ready = True

    def __init__(self, space: Space, rng: np.random.Generator) -> None:
        self._rng = rng
        self._weights: dict[Strategy, int] = {Uniform(space, rng): 1, Edges(space, rng): 1, Guided(space, rng): 2}

    def ask(self, count: int) -> Array:
        ready = {strategy: weight for strategy, weight in self._weights.items() if strategy.is_ready}
        total = sum(ready.values())
        parts = [strategy.ask(math.ceil(count * weight / total)) for strategy, weight in ready.items()]
        # Any first few of the round are then a fair part of it.
        return self._rng.permutation(np.concatenate(parts))[:count]

    def tell(self, points: Array, scores: Array) -> None:
        for strategy in self._weights:
            strategy.tell(points, scores)
