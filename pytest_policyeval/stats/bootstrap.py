"""A mean, and its approximate interval."""

import math

import numpy as np
from numpy.typing import NDArray

from .samples import Sample

_RESAMPLES = 2_000
_DRAWS_AT_ONCE = 1_000_000
# Above this many values, neighbours in sorted order are pooled, so that the time stays bounded too.
_GROUPS = 2_000


def exact_mean(values: NDArray[np.float64]) -> float:
    """Return a mean in which rounding errors do not add up. That of equal values is that value."""
    try:
        mean = math.fsum(values.tolist()) / len(values)
    except OverflowError:
        mean = math.fsum((values / len(values)).tolist())
    return float(np.clip(mean, values.min(), values.max()))


def mean_interval(sample: Sample) -> tuple[float, float]:
    """Return the bootstrap interval over a sample's independent units."""
    if not sample.is_correlated:
        return bootstrap(sample.present)
    mean = exact_mean(sample.present)
    residuals = sample.with_values(sample.values - mean).units()
    # Where every episode has a value, these are the seeds' means.
    return bootstrap(mean + residuals.totals / residuals.counts.mean())


def bootstrap(values: NDArray[np.float64]) -> tuple[float, float]:
    """A seeded 95% percentile bootstrap interval for the mean."""
    n = len(values)
    if values.min() == values.max():
        return float(values[0]), float(values[0])
    rng = np.random.default_rng(0)
    ordered = np.sort(values)
    if n <= _GROUPS:
        block = _DRAWS_AT_ONCE // n
        sizes = [min(block, _RESAMPLES - done) for done in range(0, _RESAMPLES, block)]
        means = np.concatenate([ordered[rng.integers(n, size=(size, n))].mean(axis=1) for size in sizes])
    else:
        # The extremes stay single: pooling an outlier with its neighbours would narrow the interval.
        tail = _GROUPS // 4
        middle = np.linspace(tail, n - tail, _GROUPS - 2 * tail, endpoint=False).astype(int)
        starts = np.concatenate([np.arange(tail), middle, np.arange(n - tail, n)])
        counts = np.diff(starts, append=n)
        means = rng.multinomial(n, counts / n, size=_RESAMPLES) @ (np.add.reduceat(ordered, starts) / counts) / n
    low, high = np.quantile(means, [0.025, 0.975])
    return float(low), float(high)
