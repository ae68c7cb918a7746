"""Whether failures gather at one end of some quantity, allowing for how many places were searched."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy.special import gammaln, logsumexp

ABOVE, BELOW, BEYOND = "above", "below", "beyond"

_Key = TypeVar("_Key")
_QUANTILES = (0.02, 0.05, *(tenth / 10 for tenth in range(1, 10)), 0.95, 0.98)
# The chance of naming a region when failures have nothing to do with any quantity, at most.
_FALSE_ALARMS = 0.01
_TIMES_AS_OFTEN = 3


@dataclass(frozen=True)
class Region(Generic[_Key]):
    quantity: _Key
    # BEYOND means above in absolute value.
    side: str
    threshold: float
    inside: NDArray[np.bool_]


def failure_region(quantities: Mapping[_Key, NDArray[np.float64]], failed: NDArray[np.bool_]) -> Region[_Key] | None:
    """The region with the least Fisher p-value, if that survives Bonferroni's correction and the gap is large."""
    tried, best, least = 0, None, math.inf
    for key, values in quantities.items():
        sides = {ABOVE: values, BELOW: values} | ({BEYOND: np.abs(values)} if values.min() < 0 < values.max() else {})
        for side, measured in sides.items():
            # Rounded first, so that the counts are true of the threshold that is printed.
            decimals = 1 - math.floor(math.log10(np.ptp(measured))) if np.ptp(measured) else 0
            for threshold in np.unique(np.round(np.quantile(measured, _QUANTILES), decimals)).tolist():
                inside = measured < threshold if side == BELOW else measured > threshold
                size, hits = int(inside.sum()), int((inside & failed).sum())
                if not 0 < size < len(failed):
                    continue
                tried += 1
                rest = (int(failed.sum()) - hits) / (len(failed) - size)
                if hits / size >= _TIMES_AS_OFTEN * rest and hits:
                    log_p = log_fisher(hits, size, int(failed.sum()), len(failed))
                    if log_p < least:
                        best, least = Region(key, side, threshold + 0.0, inside), log_p
    return best if best is not None and least + math.log(tried) <= math.log(_FALSE_ALARMS) else None


def log_fisher(hits: int, size: int, failures: int, n: int) -> float:
    """The log of the chance that `size` of `n` episodes, drawn at random, hold `hits` of the failures or more."""

    def log_choose(total: int, chosen: NDArray[np.int64] | int) -> NDArray[np.float64]:
        return np.asarray(gammaln(total + 1) - gammaln(chosen + 1) - gammaln(total - chosen + 1))

    counts = np.arange(hits, min(size, failures) + 1)
    return float(
        logsumexp(log_choose(failures, counts) + log_choose(n - failures, size - counts) - log_choose(n, size))
    )
