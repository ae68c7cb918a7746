"""Tests of one evaluation that may stop before a declared horizon. They read no more outcomes than they need.

`copies` says of each outcome whether its episode repeats an earlier one. What a test must show, it must show both on
all episodes and on the distinct ones.
"""

import math
from collections.abc import Iterable
from itertools import repeat
from typing import NamedTuple

import numpy as np

from pytest_policyeval.schema.significance import LEVEL
from pytest_policyeval.stats.paired.mcnemar import BETTER, NO_CLEAR_DIFFERENCE, WORSE

WITHIN_TOLERANCE = "within tolerance"
# Paths that are less likely than this are forgotten, which keeps a long horizon quick.
_NEGLIGIBLE = 1e-30


class Spending:
    """Whether hits are more likely than `chance`. By step t, it has been wrong with at most `level * t / horizon`."""

    def __init__(self, horizon: int, level: float, chance: float = 0.5) -> None:
        self._each = level / horizon * (1 + 1e-12)
        self._step = np.array([1 - chance, chance])
        # Under `chance`: how likely it is to be still running with `_fewest`, `_fewest + 1`, ... hits.
        self._running, self._fewest = np.ones(1), 0
        self._steps = self._hits = 0
        self.spent = 0.0

    @property
    def hits_needed(self) -> int:
        return self._fewest + len(self._running)

    def update(self, hit: bool | None) -> bool:
        """Whether it is shown now. None is a tie, which counts towards the horizon and says nothing."""
        self._steps += 1
        if hit is not None:
            self._running = np.convolve(self._running, self._step)
            self._hits += hit
            if self._running[0] < _NEGLIGIBLE:
                self._running, self._fewest = self._running[1:], self._fewest + 1
        while self.spent + self._running[-1] <= self._each * self._steps:
            self.spent += self._running[-1]
            self._running = self._running[:-1]
        return self._hits >= self.hits_needed


class Bet:
    """Whether the mean difference is above `-tolerance`. If it is not, the wealth is not expected to grow."""

    def __init__(self, horizon: int, level: float, tolerance: float) -> None:
        self._horizon, self._tolerance = horizon, tolerance
        self._goal = math.log(1 / level)
        self._log_wealth, self._squares, self._steps = 0.0, 1.0, 0

    def update(self, difference: int) -> bool:
        t, missing = self._steps + 1, max(self._goal - self._log_wealth, 0)
        wanted = math.sqrt(2 * missing * t / ((self._horizon - t + 1) * self._squares))
        stake = min(0.9 / (1 - self._tolerance), wanted)
        self._steps += 1
        gain = difference + self._tolerance
        self._log_wealth += math.log1p(stake * gain)
        self._squares += gain * gain
        return self._log_wealth >= self._goal


class _Improvement:
    """Whether differences of 1, 0 and -1 show a gain, or with a tolerance, that any loss is smaller than that."""

    def __init__(self, horizon: int, level: float, tolerance: float | None) -> None:
        self._test = Spending(horizon, level) if tolerance is None else Bet(horizon, level, tolerance)

    def update(self, difference: int) -> bool:
        if isinstance(self._test, Bet):
            return self._test.update(difference)
        return self._test.update(difference > 0 if difference else None)


class PairedStop(NamedTuple):
    # `better`, `worse`, `within tolerance`, or `no clear difference` where the outcomes ran out.
    verdict: str
    episodes: int


class RateStop(NamedTuple):
    # None where the outcomes ran out.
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
    """Each difference is 1, 0 or -1. With a tolerance, `within tolerance` takes the place of `better`."""
    loss = Spending(horizon, worse_level or level)
    gain, distinct_gain = _Improvement(horizon, level, tolerance), _Improvement(horizon, level, tolerance)
    shown_on_all = shown_on_distinct = False
    seen = 0
    for seen, (difference, is_copy) in enumerate(zip(differences, copies or repeat(False), strict=False), 1):
        shown_on_all = shown_on_all or gain.update(difference)
        if not is_copy:
            shown_on_distinct = shown_on_distinct or distinct_gain.update(difference)
        if shown_on_all and shown_on_distinct:
            return PairedStop(BETTER if tolerance is None else WITHIN_TOLERANCE, seen)
        if loss.update(difference < 0 if difference else None):
            return PairedStop(WORSE, seen)
    return PairedStop(NO_CLEAR_DIFFERENCE, seen)


def follow_proven_rate(
    hits: Iterable[bool], horizon: int, rate: float, *, copies: Iterable[bool] | None = None
) -> RateStop:
    """Until the true rate is shown to be above `rate`, or below it."""
    below = Spending(horizon, LEVEL, 1 - rate)
    above, distinct_above = Spending(horizon, LEVEL, rate), Spending(horizon, LEVEL, rate)
    shown_on_all = shown_on_distinct = False
    seen = 0
    for seen, (hit, is_copy) in enumerate(zip(hits, copies or repeat(False), strict=False), 1):
        shown_on_all = shown_on_all or above.update(hit)
        if not is_copy:
            shown_on_distinct = shown_on_distinct or distinct_above.update(hit)
        if shown_on_all and shown_on_distinct:
            return RateStop(True, seen)
        if below.update(not hit):
            return RateStop(False, seen)
    return RateStop(None, seen)


def follow_observed_rate(hits: Iterable[bool], horizon: int, rate: float, *, every: int = 1) -> RateStop:
    """Until the remaining episodes cannot change whether the rate over the whole horizon is at least `rate`.

    It stops only after a multiple of `every` episodes, which is a whole round of a suite.
    """
    seen = count = 0
    for seen, hit in enumerate(hits, 1):
        count += hit
        met, missed = count / horizon >= rate, (count + horizon - seen) / horizon < rate
        if (met or missed) and seen % every == 0:
            return RateStop(met, seen)
    return RateStop(None, seen)
