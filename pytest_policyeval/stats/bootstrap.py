"""A mean, and its approximate confidence interval by the bootstrap."""

import math

import numpy as np

from .samples import Floats, Sample

_RESAMPLES = 2_000
_DRAWS_AT_ONCE = 1_000_000
# Above this many values, neighbours in sorted order are pooled, so that the time stays bounded too.
_GROUPS = 2_000


def exact_mean(values: Floats) -> float:
    """Return a mean without accumulated rounding errors. Equal values give exactly that value."""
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


def bootstrap(values: Floats) -> tuple[float, float]:
    """Return a seeded 95% percentile bootstrap interval for the mean."""
    if values.min() == values.max():
        return float(values[0]), float(values[0])
    rng = np.random.default_rng(0)
    ordered = np.sort(values)
    if len(values) <= _GROUPS:
        means = _resample_values(ordered, rng)
    else:
        means = _resample_groups(ordered, rng)
    low, high = np.quantile(means, [0.025, 0.975])
    return float(low), float(high)


def _resample_values(ordered: Floats, rng: np.random.Generator) -> Floats:
    """Return the means of resamples, which are drawn in blocks to bound the memory."""
    n = len(ordered)
    block = _DRAWS_AT_ONCE // n
    means = []
    for done in range(0, _RESAMPLES, block):
        picks = rng.integers(n, size=(min(block, _RESAMPLES - done), n))
        means.append(ordered[picks].mean(axis=1))
    return np.concatenate(means)


def _resample_groups(ordered: Floats, rng: np.random.Generator) -> Floats:
    """Return the means of resamples, with each group of neighbours replaced by its mean."""
    n = len(ordered)
    # The extremes stay single: pooling an outlier with its neighbours would narrow the interval.
    tail = _GROUPS // 4
    middle = np.linspace(tail, n - tail, _GROUPS - 2 * tail, endpoint=False).astype(int)
    starts = np.concatenate([np.arange(tail), middle, np.arange(n - tail, n)])
    sizes = np.diff(starts, append=n)
    group_means = np.add.reduceat(ordered, starts) / sizes
    draws = rng.multinomial(n, sizes / n, size=_RESAMPLES)
    return np.asarray(draws @ group_means / n)
