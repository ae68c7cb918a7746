"""Sequential tests of one evaluation. They read no more outcomes than they need.

The horizon is the planned number of episodes. `copies` says of each outcome whether its episode
repeats an earlier one. A gain or a rate must be significant both on all episodes and on the
distinct ones.
"""

import math
from collections.abc import Callable, Iterable
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from pytest_policyeval.schema.significance import LEVEL
from pytest_policyeval.stats.paired.mcnemar import BETTER, NO_CLEAR_DIFFERENCE, WORSE

WITHIN_TOLERANCE = "within tolerance"
# Paths that are less likely than this are forgotten, which keeps a long horizon quick.
_NEGLIGIBLE = 1e-30


class Spending:
    """An alpha-spending test of whether hits are more likely than `chance`.

    By step t, the probability of a false positive is at most `level * t / horizon`.
    """

    def __init__(self, horizon: int, level: float, chance: float = 0.5) -> None:
        self._level_per_step = level / horizon * (1 + 1e-12)
        self._miss_or_hit = np.array([1 - chance, chance])
        # Under the null hypothesis, entry i is the probability that the test is still running
        # with `_fewest_hits + i` hits.
        self._running = np.ones(1)
        self._fewest_hits = 0
        self._steps = 0
        self._hits = 0
        self.spent = 0.0

    @property
    def hits_needed(self) -> int:
        return self._fewest_hits + len(self._running)

    def update(self, hit: bool | None) -> bool:
        """Add an outcome, and return whether the result is now significant.

        None is a tie, which counts towards the horizon and is no evidence.
        """
        self._steps += 1
        if hit is not None:
            self._running = np.convolve(self._running, self._miss_or_hit)
            self._hits += hit
            if self._running[0] < _NEGLIGIBLE:
                self._running = self._running[1:]
                self._fewest_hits += 1
        while self.spent + self._running[-1] <= self._level_per_step * self._steps:
            self.spent += self._running[-1]
            self._running = self._running[:-1]
        return self._hits >= self.hits_needed


class Bet:
    """A betting test of whether the mean difference is above `-tolerance`.

    If it is not, the wealth is not expected to grow.
    """

    def __init__(self, horizon: int, level: float, tolerance: float) -> None:
        self._horizon = horizon
        self._tolerance = tolerance
        self._log_threshold = math.log(1 / level)
        self._log_wealth = 0.0
        self._sum_of_squares = 1.0
        self._steps = 0

    def update(self, difference: int) -> bool:
        """Add a difference of 1, 0 or -1, and return whether the result is now significant."""
        self._steps += 1
        steps_left = self._horizon - self._steps + 1
        shortfall = max(self._log_threshold - self._log_wealth, 0)
        # This stake aims to reach the threshold by the horizon. The cap keeps the wealth positive.
        wanted = math.sqrt(2 * shortfall * self._steps / (steps_left * self._sum_of_squares))
        stake = min(0.9 / (1 - self._tolerance), wanted)
        gain = difference + self._tolerance
        self._log_wealth += math.log1p(stake * gain)
        self._sum_of_squares += gain * gain
        return self._log_wealth >= self._log_threshold


class _SignTest:
    """A sequential test of whether differences of 1 are more likely than differences of -1."""

    def __init__(self, horizon: int, level: float) -> None:
        self._test = Spending(horizon, level)

    def update(self, difference: int) -> bool:
        if difference == 0:
            return self._test.update(None)
        return self._test.update(difference > 0)


class _WithAndWithoutCopies:
    """Runs one test on all episodes and another on the distinct ones. A claim is shown once both have shown it."""

    def __init__(self, start_test: Callable[[], Callable[[Any], bool]]) -> None:
        self._update_all = start_test()
        self._update_distinct = start_test()
        self._shown_on_all = False
        self._shown_on_distinct = False

    def update(self, value: int, is_copy: bool) -> bool:
        self._shown_on_all = self._shown_on_all or self._update_all(value)
        if not is_copy:
            self._shown_on_distinct = self._shown_on_distinct or self._update_distinct(value)
        return self._shown_on_all and self._shown_on_distinct


def _gain_test(horizon: int, level: float, tolerance: float | None) -> _SignTest | Bet:
    """Return the test for a gain, or with a tolerance, for any loss being smaller than that."""
    if tolerance is None:
        return _SignTest(horizon, level)
    return Bet(horizon, level, tolerance)


class PairedStop(NamedTuple):
    """The verdict of a sequential comparison, and the number of episodes that it read."""

    # `better`, `worse`, `within tolerance`, or `no clear difference` if the outcomes ran out.
    verdict: str
    episodes: int


class RateStop(NamedTuple):
    """Whether a rate was met, and the number of episodes that the test read."""

    # None if the outcomes ran out.
    met: bool | None
    episodes: int


def follow_pairs(
    differences: Iterable[int],
    horizon: int,
    *,
    level: float = LEVEL,
    worse_level: float | None = None,
    tolerance: float | None = None,
    copies: Iterable[bool] | None = None,
) -> PairedStop:
    """Read differences of 1, 0 and -1 until there is a verdict.

    With a tolerance, `within tolerance` takes the place of `better`.
    """
    loss = _SignTest(horizon, worse_level or level)
    gain = _WithAndWithoutCopies(lambda: _gain_test(horizon, level, tolerance).update)
    seen = 0
    for difference, is_copy in zip(differences, copies or repeat(False), strict=False):
        seen += 1
        if gain.update(difference, is_copy):
            return PairedStop(BETTER if tolerance is None else WITHIN_TOLERANCE, seen)
        if loss.update(-difference):
            return PairedStop(WORSE, seen)
    return PairedStop(NO_CLEAR_DIFFERENCE, seen)


def follow_proven_rate(
    hits: Iterable[bool], horizon: int, rate: float, *, copies: Iterable[bool] | None = None
) -> RateStop:
    """Read outcomes until the true rate is significantly above `rate`, or below it."""
    below = Spending(horizon, LEVEL, 1 - rate)
    above = _WithAndWithoutCopies(lambda: Spending(horizon, LEVEL, rate).update)
    seen = 0
    for hit, is_copy in zip(hits, copies or repeat(False), strict=False):
        seen += 1
        if above.update(hit, is_copy):
            return RateStop(True, seen)
        if below.update(not hit):
            return RateStop(False, seen)
    return RateStop(None, seen)


def follow_observed_rate(hits: Iterable[bool], horizon: int, rate: float, *, every: int = 1) -> RateStop:
    """Read outcomes until the rest cannot change whether the observed rate reaches `rate`.

    It stops only after a multiple of `every` episodes, which is a whole round of a suite.
    """
    seen = count = 0
    for seen, hit in enumerate(hits, 1):
        count += hit
        met = count / horizon >= rate
        missed = (count + horizon - seen) / horizon < rate
        if (met or missed) and seen % every == 0:
            return RateStop(met, seen)
    return RateStop(None, seen)
