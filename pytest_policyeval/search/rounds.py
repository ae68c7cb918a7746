"""Spends a search's budget, a round at a time."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pytest_policyeval.arrays.random_streams import Stream
from pytest_policyeval.arrays.trees import Array
from pytest_policyeval.schema.batch import episode_seed
from pytest_policyeval.schema.plan import EvaluationPlan
from pytest_policyeval.schema.searches import LOOKING, SearchPlan, Trial

from .guide import Guide
from .space import Point, Space
from .strategies.mixture import Mixture
from .strategies.protocol import Strategy
from .trials import Trials

_EPISODES_PER_ROUND = 256


class Failure(NamedTuple):
    """An episode that a round found."""

    trial: Trial
    # How many episodes the search had tried, with this one.
    after: int


class _Round(NamedTuple):
    shares: Array
    points: list[Point]
    scores: Array


class Rounds:
    """The rounds of one search.

    A round depends only on the results of those before it, in their order, so it is the same on any workers.
    """

    def __init__(self, plan: EvaluationPlan, search: SearchPlan, space: Space, trials: Trials) -> None:
        self._budget = search.budget
        # A wider batch costs no less for being partly empty.
        self._size = max(_EPISODES_PER_ROUND, plan.batch)
        self._space = space
        self._trials = trials
        rng = Stream.SEARCH.generator(episode_seed(plan.seed, 0, plan.seed_offset))
        self._strategy: Strategy = Mixture(space, rng)
        self._last: _Round | None = None
        self.guide = Guide(search.guide)
        #: The episodes of the budget that are spent.
        self.looked = 0

    @property
    def count(self) -> int:
        """How many rounds the budget allows."""
        return math.ceil(self._budget / self._size)

    @property
    def left(self) -> int:
        return self._budget - self.looked

    def run_next(self, is_explained: Callable[[Point], bool]) -> list[Failure]:
        """Run a round, and return its failures, the worst first. It is led away from points that are explained."""
        if self._last is not None:
            explained = [is_explained(point) for point in self._last.points]
            self._strategy.tell(self._last.shares, np.where(explained, np.nan, self._last.scores))
        # Cutting a whole round short makes a smaller budget the beginning of a larger one.
        shares = self._strategy.ask(self._size)[: self.left]
        points = [self._space.point_at(row) for row in shares]
        trials = self._trials.each_once(points, LOOKING)
        scores = self.guide.scores(trials)
        self._last = _Round(shares, points, scores)
        worst_first = np.argsort(scores, kind="stable").tolist()
        failures = [
            Failure(trials[index], self.looked + index + 1) for index in worst_first if trials[index].is_failure
        ]
        self.looked += len(trials)
        return failures
