"""Quantiles as rates: the `q` quantile is at most `v` if a share `q` of the values is at most `v`.

A value of infinity stands for an episode that misses every limit.
"""

import math
from bisect import bisect_left

import numpy as np

from .intervals import rate_lower_bound
from .samples import Floats, Sample

# Keeps (1 - 0.95) * 100 = 5.000000000000004 from being rounded up to 6.
_SLACK = 1e-9


def observed_quantile(values: Floats, share: float) -> float:
    """Return the least of the values that `share` of them do not exceed. It is never interpolated."""
    rank = max(1, math.ceil(share * len(values) - _SLACK))
    return float(np.sort(values)[rank - 1])


def flags_at_most(values: Floats, limit: float) -> Floats:
    """Return 1 for each value that is at most `limit`, 0 for the others, and NaN for a NaN."""
    return np.where(np.isnan(values), np.nan, values <= limit)


def quantile_upper_bound(sample: Sample, share: float) -> float:
    """Return the least value that the quantile is proven not to exceed, or infinity if there is none."""
    candidates = np.unique(sample.values[np.isfinite(sample.values)]).tolist()

    def is_proven(limit: float) -> bool:
        return rate_lower_bound(sample.with_values(flags_at_most(sample.values, limit))) >= share

    first = bisect_left(candidates, True, key=is_proven)
    if first == len(candidates):
        return math.inf
    return float(candidates[first])
