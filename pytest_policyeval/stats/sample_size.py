"""How many episodes a fresh run needs for an 80% chance to show something, if the rates seen so far hold.

The power is that of the gate's own exact test: the normal formula asks for too few. None stands for more than any run
can have, as when the rates seen are on the wrong side of the gate.
"""

import math
from bisect import bisect_left
from collections.abc import Callable
from statistics import NormalDist

import numpy as np
from scipy.special import betainc, gammaln, xlog1py, xlogy

from pytest_policyeval.base.validation import MAX_EPISODES
from pytest_policyeval.schema.significance import LEVEL
from pytest_policyeval.stats.paired.mcnemar import within_tolerance

from .betting import log_evidence, log_factors
from .samples import Sample, Units

POWER = 0.8
_UNITS_TO_PLAN_WITH = 20_000
# Stands for the log of a wealth of 0, so that spreads stay finite.
_RUIN = -1e6
# Whole numbers of two digits and zeros.
_SIZES = sorted(
    {size for digits in range(1, 101) for zeros in range(6) if (size := digits * 10**zeros) <= MAX_EPISODES}
)


def episodes_to_prove(observed: float, rate: float) -> int | None:
    def power(n: int) -> float:
        needed = bisect_left(range(n + 1), True, key=lambda count: _at_least(count, n, rate) <= LEVEL)
        return _at_least(needed, n, observed)

    return _fewest(power) if observed > rate else None


def episodes_for_tolerance(improved: float, regressed: float, tolerance: float) -> int | None:
    """`improved` and `regressed` are shares of the episodes."""
    if improved - regressed <= -tolerance:
        return None
    return _fewest(lambda n: tolerance_power(improved, regressed, tolerance, n))


def tolerance_power(improved: float, regressed: float, tolerance: float, n: int) -> float:
    changing = min(improved + regressed, 1)
    spread = math.sqrt(n * changing * (1 - changing))
    # Over the likely counts of episodes that change. Where those are very many, an even sample of them.
    low, high = max(0, math.floor(n * changing - 5 * spread - 3)), min(n, math.ceil(n * changing + 5 * spread + 3))
    counts = np.arange(low, high + 1, max(1, int(spread / 4))) if spread else np.array([round(n * changing)])
    logs = xlogy(counts, changing) + xlog1py(n - counts, -changing) - gammaln(counts + 1) - gammaln(n - counts + 1)

    def passes(changed: int) -> float:
        wins = bisect_left(range(changed + 1), True, key=lambda b: within_tolerance(b, changed - b, n, tolerance))
        return _at_least(wins, changed, improved / changing if changing else 0)

    return float(np.average([passes(changed) for changed in counts.tolist()], weights=np.exp(logs - logs.max())))


def episodes_for_mean(room: float, deviation: float) -> int | None:
    """For a mean that lies `room` on the right side of its limit. Means have only the normal formula."""
    z = NormalDist().inv_cdf(1 - LEVEL) + NormalDist().inv_cdf(POWER)
    return _fewest(lambda n: float(room * math.sqrt(n) >= z * deviation)) if room > 0 else None


def episodes_for_bet(sample: Sample, low: float, mean: float) -> int | None:
    """Return the episodes with a value that it takes to show a mean above `mean`, by the normal formula."""
    units = sample.units()
    if mean <= low or units.totals.sum() <= mean * units.counts.sum():
        return None
    # An even selection is enough for an estimate.
    picked = np.argsort(units.totals)[:: max(1, len(units.totals) // _UNITS_TO_PLAN_WITH)]
    factors = log_factors(Units(units.totals[picked], units.counts[picked], units.capacity), low, mean)
    factors = np.maximum(factors, _RUIN)
    growth, spread = factors.mean(axis=1), factors.std(axis=1)

    def is_enough(n: int) -> float:
        unlucky = n * growth - NormalDist().inv_cdf(POWER) * math.sqrt(n) * spread
        return float(log_evidence(sample, unlucky) >= -math.log(LEVEL))

    needed = _fewest(is_enough)
    return needed and math.ceil(needed * units.counts.mean())


def _at_least(count: int, n: int, chance: float) -> float:
    return 1.0 if count <= 0 else 0.0 if count > n else float(betainc(count, n - count + 1, chance))


def _fewest(power: Callable[[int], float]) -> int | None:
    place = bisect_left(_SIZES, True, key=lambda n: power(n) >= POWER)
    return _SIZES[place] if place < len(_SIZES) else None
