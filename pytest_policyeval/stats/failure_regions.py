"""A search for a range of some quantity in which failures concentrate."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy.special import gammaln, logsumexp

ABOVE, BELOW, BEYOND = "above", "below", "beyond"

_Key = TypeVar("_Key")
_QUANTILES = (0.02, 0.05, *(tenth / 10 for tenth in range(1, 10)), 0.95, 0.98)
# The highest probability of naming a region when failures are independent of every quantity.
_FALSE_ALARM_RATE = 0.01
# Failures must be this many times as frequent inside a region as outside it, or successes the other way round.
_MIN_RISK_RATIO = 3


@dataclass(frozen=True)
class Region(Generic[_Key]):
    """The episodes in which a quantity lies on one side of a threshold.

    Attributes:
        quantity: The quantity's key.
        side: ABOVE, BELOW or BEYOND, which means above in absolute value.
        threshold: The region's edge, in the quantity's units.
        inside: Whether each episode is in the region.
    """

    quantity: _Key
    side: str
    threshold: float
    inside: NDArray[np.bool_]


def failure_region(quantities: Mapping[_Key, NDArray[np.float64]], failed: NDArray[np.bool_]) -> Region[_Key] | None:
    """Return the region with the least p-value in Fisher's exact test, or None if none stands out.

    A region must fail much more often than the rest, and must stay significant after Bonferroni's
    correction for the number of regions that were tried.

    Args:
        quantities: Each quantity's value in each episode.
        failed: Whether each episode failed.
    """
    episodes = len(failed)
    failures = int(failed.sum())
    tried = 0
    best = None
    best_log_p = math.inf
    for region in _candidate_regions(quantities):
        size = int(region.inside.sum())
        if not 0 < size < episodes:
            continue
        tried += 1
        hits = int((region.inside & failed).sum())
        rate_outside = (failures - hits) / (episodes - size)
        if hits == 0 or not _is_large_difference(hits / size, rate_outside):
            continue
        log_p = log_fisher(hits, size, failures, episodes)
        if log_p < best_log_p:
            best = region
            best_log_p = log_p
    if best is not None and best_log_p + math.log(tried) <= math.log(_FALSE_ALARM_RATE):
        return best
    return None


def _is_large_difference(inside: float, outside: float) -> bool:
    """Compare two failure rates. Where most episodes fail, it is the successes that tell a region apart."""
    return inside >= _MIN_RISK_RATIO * outside or 1 - outside >= _MIN_RISK_RATIO * (1 - inside)


def ranked_quantities(quantities: Mapping[_Key, NDArray[np.float64]], failed: NDArray[np.bool_]) -> list[_Key]:
    """Return the quantities' keys, by the least p-value of any of their regions. None need be significant."""
    least = dict.fromkeys(quantities, 0.0)
    for region in _candidate_regions(quantities):
        if hits := int((region.inside & failed).sum()):
            log_p = log_fisher(hits, int(region.inside.sum()), int(failed.sum()), len(failed))
            least[region.quantity] = min(least[region.quantity], log_p)
    return sorted(least, key=least.__getitem__)


def _candidate_regions(quantities: Mapping[_Key, NDArray[np.float64]]) -> Iterator[Region[_Key]]:
    for key, values in quantities.items():
        sides = {ABOVE: values, BELOW: values}
        if values.min() < 0 < values.max():
            sides[BEYOND] = np.abs(values)
        for side, measured in sides.items():
            for threshold in _thresholds(measured):
                if side == BELOW:
                    inside = measured < threshold
                else:
                    inside = measured > threshold
                # Adding 0 turns a negative zero into a plain one.
                yield Region(key, side, threshold + 0.0, inside)


def _thresholds(values: NDArray[np.float64]) -> list[float]:
    """Return quantiles that are already rounded, so that counts are true of the printed threshold."""
    decimals = 0
    if spread := np.ptp(values):
        decimals = 1 - math.floor(math.log10(spread))
    rounded = np.round(np.quantile(values, _QUANTILES), decimals)
    return [float(threshold) for threshold in np.unique(rounded)]


def log_fisher(hits: int, size: int, failures: int, n: int) -> float:
    """Return the log probability that `size` of `n` random episodes hold at least `hits` failures."""
    counts = np.arange(hits, min(size, failures) + 1)
    log_ways = _log_choose(failures, counts) + _log_choose(n - failures, size - counts)
    return float(logsumexp(log_ways - _log_choose(n, size)))


def _log_choose(total: int, chosen: NDArray[np.int64] | int) -> NDArray[np.float64]:
    return np.asarray(gammaln(total + 1) - gammaln(chosen + 1) - gammaln(total - chosen + 1))
