"""Confidence intervals for one rate."""

import math
from statistics import NormalDist

from scipy.special import betaincinv

from pytest_policyeval.schema.significance import LEVEL

from . import betting
from .samples import Sample


def wilson(count: int, n: int, confidence: float = 0.95) -> tuple[float, float]:
    """Return Wilson's score interval for `count` successes in `n` trials."""
    z = NormalDist().inv_cdf(0.5 + confidence / 2)
    centre = (count + z * z / 2) / (n + z * z)
    half_width = z * math.sqrt(count * (n - count) / n + z * z / 4) / (n + z * z)
    low, high = 0.0, 1.0
    if count != 0:
        low = centre - half_width
    if count != n:
        high = centre + half_width
    return low, high


def clopper_pearson(count: int, n: int, confidence: float = 0.95) -> tuple[float, float]:
    """Return the exact interval for `count` successes in `n` trials.

    Whatever the true rate, each end is wrong with probability `(1 - confidence) / 2` at most.
    """
    tail = (1 - confidence) / 2
    low, high = 0.0, 1.0
    if count != 0:
        low = float(betaincinv(count, n - count + 1, tail))
    if count != n:
        high = float(betaincinv(count + 1, n - count, 1 - tail))
    return low, high


def rate_lower_bound(sample: Sample, level: float = LEVEL) -> float:
    """Return a lower bound on the rate of 1s, which is too high with probability `level` at most."""
    if sample.is_correlated:
        return betting.lower_bound(sample, 0, level)
    bounds = []
    for each in sample.with_and_without_copies():
        flags = each.present
        low, _ = clopper_pearson(int(flags.sum()), len(flags), 1 - 2 * level)
        bounds.append(low)
    return min(bounds)


def rate_interval(sample: Sample) -> tuple[float, float]:
    """Return the 95% confidence interval that reports give for values of 1 and 0."""
    flags = sample.present
    if len(flags) == 0:
        return 0.0, 1.0
    if sample.is_correlated:
        failures = sample.with_values(1 - sample.values)
        return betting.lower_bound(sample, 0), 1 - betting.lower_bound(failures, 0)
    return wilson(int(flags.sum()), len(flags))
