"""Power analysis: the episodes that a fresh run needs for an 80% chance to settle a gate.

It assumes that the rates seen so far hold. The power is that of the gate's own exact test,
because the normal formula asks for too few. None stands for more episodes than any run can
have, as when the rates seen are on the wrong side of the gate.
"""

import math
from bisect import bisect_left
from collections.abc import Callable
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray
from scipy.special import betainc, gammaln, xlog1py, xlogy

from pytest_policyeval.base.validation import MAX_EPISODES
from pytest_policyeval.schema.significance import LEVEL
from pytest_policyeval.stats.paired.mcnemar import within_tolerance

from .betting import log_evidence, log_factors
from .samples import Sample, Units

POWER = 0.8
_UNITS_TO_PLAN_WITH = 20_000
# This stands for the log of a wealth of 0, so that standard deviations stay finite.
_LOG_OF_ZERO = -1e6
# The sizes that may be advised have two significant digits.
_ROUND_NUMBERS: set[int] = {digits * 10**zeros for digits in range(1, 101) for zeros in range(6)}
_SIZES = sorted(size for size in _ROUND_NUMBERS if size <= MAX_EPISODES)


def episodes_to_prove(observed: float, rate: float) -> int | None:
    """Return the episodes needed to prove `rate`, if the true rate is `observed`."""

    def power(n: int) -> float:
        def proves_rate(successes: int) -> bool:
            return _binomial_tail(successes, n, rate) <= LEVEL

        successes_needed = bisect_left(range(n + 1), True, key=proves_rate)
        return _binomial_tail(successes_needed, n, observed)

    if observed > rate:
        return _smallest_size(lambda n: power(n) >= POWER)
    return None


def episodes_for_tolerance(improved: float, regressed: float, tolerance: float) -> int | None:
    """Return the episodes needed to show that any loss is less than `tolerance`.

    Args:
        improved: The share of episodes in which only the policy succeeds.
        regressed: The share in which only the baseline succeeds.
        tolerance: A difference of rates.
    """
    if improved - regressed <= -tolerance:
        return None
    return _smallest_size(lambda n: tolerance_power(improved, regressed, tolerance, n) >= POWER)


def tolerance_power(improved: float, regressed: float, tolerance: float, n: int) -> float:
    """Return the probability that `n` episodes show any loss to be less than `tolerance`."""
    change_rate = min(improved + regressed, 1)
    win_rate = 0.0
    if change_rate:
        win_rate = improved / change_rate

    def power_given(changed: int) -> float:
        def passes(wins: int) -> bool:
            return within_tolerance(wins, changed - wins, n, tolerance)

        wins_needed = bisect_left(range(changed + 1), True, key=passes)
        return _binomial_tail(wins_needed, changed, win_rate)

    # Average over the number of episodes that change, weighted by its binomial probability.
    counts = _likely_counts(n, change_rate)
    log_weights = xlogy(counts, change_rate) + xlog1py(n - counts, -change_rate)
    log_weights = log_weights - gammaln(counts + 1) - gammaln(n - counts + 1)
    powers = [power_given(changed) for changed in counts.tolist()]
    return float(np.average(powers, weights=np.exp(log_weights - log_weights.max())))


def _likely_counts(n: int, chance: float) -> NDArray[np.int64]:
    """Return the likely values of a binomial count, or an even sample if they are very many."""
    deviation = math.sqrt(n * chance * (1 - chance))
    if not deviation:
        return np.array([round(n * chance)])
    low = max(0, math.floor(n * chance - 5 * deviation - 3))
    high = min(n, math.ceil(n * chance + 5 * deviation + 3))
    return np.arange(low, high + 1, max(1, int(deviation / 4)))


def episodes_for_mean(margin: float, deviation: float) -> int | None:
    """Return the episodes needed for a mean that is `margin` on the passing side of its limit.

    Means have only the normal formula. `deviation` is the values' standard deviation.
    """
    z = NormalDist().inv_cdf(1 - LEVEL) + NormalDist().inv_cdf(POWER)
    if margin > 0:
        return _smallest_size(lambda n: margin * math.sqrt(n) >= z * deviation)
    return None


def episodes_for_bet(sample: Sample, low: float, mean: float) -> int | None:
    """Return the episodes with a value that the betting test needs to show a mean above `mean`.

    The log of the wealth is taken to be normally distributed.
    """
    units = sample.units()
    if mean <= low or units.totals.sum() <= mean * units.counts.sum():
        return None
    # An even selection is enough for an estimate.
    stride = max(1, len(units.totals) // _UNITS_TO_PLAN_WITH)
    picked = np.argsort(units.totals)[::stride]
    selection = Units(units.totals[picked], units.counts[picked], units.capacity)
    factors = np.maximum(log_factors(selection, low, mean), _LOG_OF_ZERO)
    growth = factors.mean(axis=1)
    deviation = factors.std(axis=1)

    def is_enough(n: int) -> bool:
        unlucky_log_wealths = n * growth - NormalDist().inv_cdf(POWER) * math.sqrt(n) * deviation
        return log_evidence(sample, unlucky_log_wealths) >= -math.log(LEVEL)

    units_needed = _smallest_size(is_enough)
    if units_needed is None:
        return None
    return math.ceil(units_needed * float(units.counts.mean()))


def _binomial_tail(count: int, n: int, chance: float) -> float:
    """Return the probability of at least `count` successes in `n` trials."""
    if count <= 0:
        return 1.0
    if count > n:
        return 0.0
    return float(betainc(count, n - count + 1, chance))


def _smallest_size(is_enough: Callable[[int], bool]) -> int | None:
    index = bisect_left(_SIZES, True, key=is_enough)
    if index == len(_SIZES):
        return None
    return _SIZES[index]
