"""The betting test of whether values that are never below `low` have a mean above `mean`.

It is valid for any distribution. A gambler stakes a fixed share of their wealth on each value
in turn, at odds that are fair if the true mean is `mean`. Wealth that has grown `1 / level`
times is evidence that the mean is higher.
"""

import math

import numpy as np
from scipy.optimize import brentq
from scipy.special import logsumexp

from pytest_policyeval.schema.significance import LEVEL

from .samples import Floats, Sample, Units

# The shares of the wealth that are tried as the stake.
STAKES = np.arange(1, 101) / 100
_UNITS_AT_ONCE = 10_000
# The search for a bound starts this share of the way from `low` to the observed mean.
_NEAREST_TO_LOW = 1e-9


def log_factors(units: Units, low: float, mean: float) -> Floats:
    """Return the log of what each unit multiplies the wealth by, with a row for each stake."""
    returns = (units.totals - mean * units.counts) / (units.capacity * (mean - low))
    # The whole wealth, staked on a value of `low`, is lost.
    with np.errstate(divide="ignore"):
        return np.asarray(np.log1p(np.outer(STAKES, np.maximum(returns, -1))))


def log_average(log_wealths: Floats) -> float:
    """Return the log of the average wealth over the stakes."""
    return float(logsumexp(log_wealths)) - math.log(len(STAKES))


def log_evidence(sample: Sample, log_wealths: Floats) -> float:
    """Combine the log wealths of all stakes into the test statistic.

    The best stake may be picked afterwards only if all units have one distribution. Episodes of
    different evaluations have several, so for those the stakes are averaged.
    """
    if sample.is_pooled and not sample.shared_seeds:
        return log_average(log_wealths)
    return float(log_wealths.max())


class _Wealth:
    """The wealth that one sample earns, as a function of the hypothesised mean."""

    def __init__(self, sample: Sample, low: float) -> None:
        self._sample = sample
        self._low = low
        units = sample.units()
        self.observed = float(units.totals.sum() / units.counts.sum())
        # Equal units are computed once. A complex number lets np.unique compare both fields.
        unique, self._repeats = np.unique(units.totals + 1j * units.counts, return_counts=True)
        self._units = Units(unique.real, unique.imag, units.capacity)

    def log_wealth(self, mean: float) -> float:
        totals, counts, capacity = self._units
        log_wealths = np.zeros(len(STAKES))
        for start in range(0, len(totals), _UNITS_AT_ONCE):
            part = slice(start, start + _UNITS_AT_ONCE)
            factors = log_factors(Units(totals[part], counts[part], capacity), self._low, mean)
            log_wealths += (factors * self._repeats[part]).sum(axis=1)
        return log_evidence(self._sample, log_wealths)

    def lower_bound(self, level: float) -> float:
        log_threshold = -math.log(level)
        distance = self.observed - self._low
        nearest = self._low + distance * _NEAREST_TO_LOW
        if nearest <= self._low or self.log_wealth(nearest) < log_threshold:
            return self._low

        def excess(mean: float) -> float:
            return self.log_wealth(mean) - log_threshold

        return float(brentq(excess, nearest, self.observed, xtol=distance * 1e-13))


def lower_bound(sample: Sample, low: float, level: float = LEVEL) -> float:
    """Return a lower confidence bound on the mean. It is too high with probability `level` at most."""
    bets = [_Wealth(each, low) for each in sample.with_and_without_copies()]
    return min(bet.lower_bound(level) for bet in bets)


def p_value(sample: Sample, low: float, mean: float) -> float:
    """Return the one-sided p-value of the hypothesis that the true mean is at most `mean`."""
    bets = [_Wealth(each, low) for each in sample.with_and_without_copies()]
    log_wealth = min(bet.log_wealth(mean) for bet in bets)
    return math.exp(-max(log_wealth, 0))
