"""How far a policy's value function can be believed. It certifies an episode that starts at a value of 0 or more."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .result import Rate, Result

_BINS_ON_EACH_SIDE = 4
_FEWEST_IN_A_BIN = 10


@dataclass(frozen=True)
class Bin:
    """The episodes whose values lie from `low` to `high`."""

    low: float
    high: float
    success: Rate


@dataclass(frozen=True)
class Certificate:
    #: Successes among the certified episodes.
    precision: Rate
    #: Certified episodes among the failures.
    false_safe: Rate
    #: From the lowest values to the highest. No bin lies on both sides of 0.
    calibration: tuple[Bin, ...]
    #: The episodes that are left out, because their value was not finite.
    ungraded: tuple[int, ...]


def grade(result: Result) -> Certificate | None:
    """None without values, or without verdicts to hold them against."""
    if result.success is None or all(row.value is None for row in result.rows):
        return None
    values = np.array([math.nan if row.value is None else row.value for row in result.rows])
    graded = np.isfinite(values)
    solved = np.array([bool(row.success) for row in result.rows])
    certified = values >= 0

    def share(flags: np.ndarray, among: np.ndarray) -> Rate:
        return result.rate(np.where(among & graded, flags, np.nan))

    bins = []
    for side in (graded & ~certified, graded & certified):
        places = np.searchsorted(_edges(values[side]), values, side="left")
        for inside in (side & (places == place) for place in np.unique(places[side])):
            bins.append(Bin(float(values[inside].min()), float(values[inside].max()), share(solved, inside)))
    ungraded = tuple(np.flatnonzero(~graded).tolist())
    return Certificate(share(solved, certified), share(certified, ~solved), tuple(bins), ungraded)


def _edges(values: np.ndarray) -> Sequence[float]:
    """Between bins of about equal size. Equal values share a bin."""
    count = min(_BINS_ON_EACH_SIDE, len(values) // _FEWEST_IN_A_BIN)
    return [float(np.quantile(values, place / count)) for place in range(1, count)]
