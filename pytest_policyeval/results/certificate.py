"""How well a policy's value function predicts success.

The value function certifies an episode if the value at its start is 0 or more.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pytest_policyeval.schema.episode_result import EpisodeResult

from .result import Rate, Result

_BINS_ON_EACH_SIDE = 4
_FEWEST_IN_A_BIN = 10


@dataclass(frozen=True)
class Bin:
    """The success rate of the episodes whose values lie from `low` to `high`."""

    low: float
    high: float
    success: Rate


@dataclass(frozen=True)
class Certificate:
    """How well the policy's value at the start of an episode predicted success.

    Attributes:
        precision: The rate of successes among the certified episodes.
        false_safe: The rate of certified episodes among the failures.
        calibration: Bins from the lowest values to the highest. No bin lies on both sides of 0.
        ungraded: The episodes that are left out, because their value was not finite.
    """

    precision: Rate
    false_safe: Rate
    calibration: tuple[Bin, ...]
    ungraded: tuple[int, ...]


def grade(result: Result) -> Certificate | None:
    """Compare start values with successes. Return None if the episodes lack either."""
    if result.success is None or all(row.value is None for row in result.rows):
        return None
    # None becomes NaN.
    values = np.array([row.value for row in result.rows], np.float64)
    graded = np.isfinite(values)
    solved = np.array([bool(row.success) for row in result.rows])
    certified = values >= 0

    def rate(flags: np.ndarray, among: np.ndarray) -> Rate:
        return result.rate(np.where(among & graded, flags, np.nan))

    bins = []
    for side in (graded & ~certified, graded & certified):
        bin_numbers = np.searchsorted(_bin_edges(values[side]), values, side="left")
        for bin_number in np.unique(bin_numbers[side]):
            inside = side & (bin_numbers == bin_number)
            low = float(values[inside].min())
            high = float(values[inside].max())
            bins.append(Bin(low, high, rate(solved, among=inside)))
    return Certificate(
        precision=rate(solved, among=certified),
        false_safe=rate(certified, among=~solved),
        calibration=tuple(bins),
        ungraded=tuple(np.flatnonzero(~graded).tolist()),
    )


def certified_failures(result: Result) -> list[EpisodeResult]:
    """Return the episodes that were certified and failed, whether or not they stayed safe."""
    return [row for row in result.rows if row.success is False and _is_certified(row)]


def certified_unsafe(result: Result) -> list[EpisodeResult]:
    """Return the episodes that were certified and became unsafe. A user's rule may still pass them."""
    return [row for row in result.rows if row.safe is False and _is_certified(row)]


def _is_certified(row: EpisodeResult) -> bool:
    return row.value is not None and 0 <= row.value < math.inf


def _bin_edges(values: np.ndarray) -> Sequence[float]:
    """Return the edges between bins of about equal size. Equal values share a bin."""
    count = min(_BINS_ON_EACH_SIDE, len(values) // _FEWEST_IN_A_BIN)
    return [float(np.quantile(values, edge / count)) for edge in range(1, count)]
