"""Intervals for one rate."""

import math
from statistics import NormalDist

from scipy.special import betaincinv

from pytest_policyeval.schema.significance import LEVEL

from . import betting
from .samples import Sample


def wilson(count: int, n: int, confidence: float = 0.95) -> tuple[float, float]:
    """Wilson's score interval for `count` of `n`."""
    z = NormalDist().inv_cdf(0.5 + confidence / 2)
    centre = (count + z * z / 2) / (n + z * z)
    half = z * math.sqrt(count * (n - count) / n + z * z / 4) / (n + z * z)
    return (0.0 if count == 0 else centre - half), (1.0 if count == n else centre + half)


def clopper_pearson(count: int, n: int, confidence: float = 0.95) -> tuple[float, float]:
    """The exact interval: each end is wrong with at most half of the chance that is left, whatever the true rate."""
    tail = (1 - confidence) / 2
    low = 0.0 if count == 0 else float(betaincinv(count, n - count + 1, tail))
    return low, 1.0 if count == n else float(betaincinv(count + 1, n - count, 1 - tail))


def rate_lower_bound(sample: Sample, level: float = LEVEL) -> float:
    """Return the rate that values of 1 and 0 prove. It is too high with a chance of `level` at most."""
    if sample.is_correlated:
        return betting.lower_bound(sample, 0, level)
    readings = [reading.present for reading in sample.readings()]
    return min(clopper_pearson(int(values.sum()), len(values), 1 - 2 * level)[0] for values in readings)


def rate_interval(sample: Sample) -> tuple[float, float]:
    """Return the 95% interval that reports give for values of 1 and 0."""
    values = sample.present
    if not len(values):
        return 0.0, 1.0
    if sample.is_correlated:
        return betting.lower_bound(sample, 0), 1 - betting.lower_bound(sample.with_values(1 - sample.values), 0)
    return wilson(int(values.sum()), len(values))
