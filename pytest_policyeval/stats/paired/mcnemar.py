"""McNemar's exact test, and the confidence interval of Fay and Lumbard that matches it.

Of `n` pairs of episodes, `wins` improved and `losses` regressed. D is the policy's true rate
minus the baseline's.
"""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray
from scipy.special import betainc, betaln, xlog1py, xlogy

from pytest_policyeval.schema.significance import LEVEL

BETTER = "better"
WORSE = "worse"
NO_CLEAR_DIFFERENCE = "no clear difference"

_BISECTIONS = 44


@dataclass(frozen=True)
class PairedTest:
    """The result of a paired test.

    Attributes:
        verdict: `better`, `worse` or `no clear difference`.
        difference: The observed mean difference.
        low: The lower end of its confidence interval.
        high: The upper end.
        p_value: The two-sided p-value.
        approximate: Whether the verdict is `better` or `worse` with no guarantee on its error rate.
    """

    verdict: str
    difference: float
    low: float
    high: float
    p_value: float
    approximate: bool = False


def verdict_of(low: float, high: float) -> str:
    """Read a verdict off the interval of a gain, so that the two cannot disagree."""
    if low > 0:
        return BETTER
    if high < 0:
        return WORSE
    return NO_CLEAR_DIFFERENCE


def paired_test(wins: int, losses: int, n: int, worse_level: float = LEVEL, level: float = LEVEL) -> PairedTest:
    """Test for a gain at `level` and a loss at `worse_level`. Each gives its end of the interval."""
    low = _lower_limit(wins, losses, n, level)
    high = -_lower_limit(losses, wins, n, worse_level)
    p_better = p_at_most(0.0, wins, losses, n)
    p_worse = p_at_most(0.0, losses, wins, n)
    p_value = min(1.0, 2 * min(p_better, p_worse))
    return PairedTest(verdict_of(low, high), (wins - losses) / n, low, high, p_value)


def within_tolerance(wins: int, losses: int, n: int, tolerance: float) -> bool:
    """Return whether D > -tolerance is significant."""
    return p_at_most(-tolerance, wins, losses, n) <= LEVEL


def p_at_most(x: float, wins: int, losses: int, n: int) -> float:
    """Return the p-value of the hypothesis D <= x.

    It is P(T (2B - 1) <= x), where T is the share of pairs that differ and B the share of those
    that improved. Both have beta distributions.
    """
    changed = wins + losses
    if wins == 0:
        if x >= 0 or changed == n:
            return 1.0
        return 1 - float(betainc(changed + 1, n - changed, -x))
    if x == 0 or (x < 0 and changed == n):
        return float(betainc(wins, losses + 1, (1 + x) / 2))

    # T follows Beta(a, b).
    if x < 0:
        a, b = changed + 1, n - changed
    else:
        a, b = changed, n - changed + 1
    # Where T <= x, the event holds whatever B is.
    p_certain = 0.0
    if x > 0:
        p_certain = float(betainc(a, b, x))

    # Integrate over the rest of T, within 12 standard deviations of its mean.
    mean = a / (a + b)
    half_width = 12 * math.sqrt(mean * (1 - mean) / (a + b + 1))
    start = max(abs(x), mean - half_width)
    stop = min(1.0, mean + half_width)
    if start >= stop:
        return p_certain
    nodes, weights = _quadrature()
    t = start + (stop - start) * nodes
    density = np.exp(xlogy(a - 1, t) + xlog1py(b - 1, -t) - betaln(a, b))
    p_given_t = betainc(wins, losses + 1, (1 + x / t) / 2)
    return p_certain + (stop - start) * float(weights @ (p_given_t * density))


@cache
def _quadrature() -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return Gauss-Legendre nodes and weights on [0, 1]."""
    nodes, weights = np.polynomial.legendre.leggauss(64)
    return (nodes + 1) / 2, weights / 2


def _lower_limit(wins: int, losses: int, n: int, level: float) -> float:
    """Find the lower confidence limit of D by bisection."""
    if losses == n:
        return -1.0
    # Searching only the verdict's side of 0 keeps the interval and the verdict in agreement.
    if p_at_most(0.0, wins, losses, n) <= level:
        low, high = 0.0, 1.0
    else:
        low, high = -1.0, 0.0
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        if p_at_most(middle, wins, losses, n) <= level:
            low = middle
        else:
            high = middle
    return (low + high) / 2
