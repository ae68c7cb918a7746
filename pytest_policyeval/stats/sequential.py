"""Tests that may stop before a declared horizon. They read outcomes in order, and no more than they need.

With `every`, outcomes come in rounds of one from each task of a suite, and a test stops only after a whole round.
A tolerance or a proven rate is for one task only.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ..records.levels import LEVEL
from .paired import BETTER, NO_CLEAR_DIFFERENCE, WORSE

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
    every: int = 1,
) -> PairedStop:
    """Each difference is 1, 0 or -1. With a tolerance, `within tolerance` takes the place of `better`.

    A round counts as one pair, by the sign of its sum: its episodes share a seed, and may well go alike.
    """
    rounds = horizon // every
    worse, better = Spending(rounds, worse_level or level), Spending(rounds, level)
    bet = None if tolerance is None else Bet(rounds, level, tolerance)
    seen = 0
    for seen, difference in enumerate(map(sum, zip(*[iter(differences)] * every, strict=True)), 1):
        bad = worse.update(difference < 0 if difference else None)
        good = better.update(difference > 0 if difference else None) if bet is None else bet.update(difference)
        if good or bad:
            return PairedStop(WORSE if not good else BETTER if bet is None else WITHIN_TOLERANCE, seen * every)
    return PairedStop(NO_CLEAR_DIFFERENCE, seen * every)


def follow_proven_rate(hits: Iterable[bool], horizon: int, rate: float) -> RateStop:
    """Until the true rate is shown to be above `rate`, or below it."""
    above, below = Spending(horizon, LEVEL, rate), Spending(horizon, LEVEL, 1 - rate)
    seen = 0
    for seen, hit in enumerate(hits, 1):
        met, missed = above.update(hit), below.update(not hit)
        if met or missed:
            return RateStop(met, seen)
    return RateStop(None, seen)


def follow_observed_rate(hits: Iterable[bool], horizon: int, rate: float, *, every: int = 1) -> RateStop:
    """Until the remaining episodes cannot change whether the rate over the whole horizon is at least `rate`."""
    seen = count = 0
    for seen, hit in enumerate(hits, 1):
        count += hit
        met, missed = count / horizon >= rate, (count + horizon - seen) / horizon < rate
        if (met or missed) and seen % every == 0:
            return RateStop(met, seen)
    return RateStop(None, seen)
