"""Two checkpoints on the same episodes: McNemar's exact test, and the interval of Fay and Lumbard that matches it.

`wins` episodes improved and `losses` regressed, of `n` pairs. D is the policy's rate minus the baseline's.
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


@dataclass(frozen=True)
class PairedTest:
    verdict: str
    difference: float
    low: float
    high: float
    p_value: float
    # Whether the verdict is `better` or `worse` with no guarantee on its error rate.
    approximate: bool = False


def verdict_of(low: float, high: float) -> str:
    """Read a verdict off the interval of a gain, so that the two cannot disagree."""
    if low > 0:
        return BETTER
    if high < 0:
        return WORSE
    return NO_CLEAR_DIFFERENCE


def paired_test(wins: int, losses: int, n: int, worse_level: float = LEVEL, level: float = LEVEL) -> PairedTest:
    """The interval's lower end is at `level`, as `better` is, and its upper end at `worse_level`."""
    low = _lower_limit(wins, losses, n, level)
    high = -_lower_limit(losses, wins, n, worse_level)
    p_better, p_worse = p_at_most(0.0, wins, losses, n), p_at_most(0.0, losses, wins, n)
    return PairedTest(verdict_of(low, high), (wins - losses) / n, low, high, min(1.0, 2 * min(p_better, p_worse)))


def within_tolerance(wins: int, losses: int, n: int, tolerance: float) -> bool:
    """Whether D > -tolerance is shown."""
    return p_at_most(-tolerance, wins, losses, n) <= LEVEL


def p_at_most(x: float, wins: int, losses: int, n: int) -> float:
    """The p-value of the hypothesis D <= x.

    It is P(T (2B - 1) <= x), where T is the share of pairs that differ and B the share of those that improved.
    """
    changed = wins + losses
    if wins == 0:
        return 1.0 if x >= 0 or changed == n else 1 - float(betainc(changed + 1, n - changed, -x))
    if x == 0 or (x < 0 and changed == n):
        return float(betainc(wins, losses + 1, (1 + x) / 2))
    a, b = (changed + 1, n - changed) if x < 0 else (changed, n - changed + 1)
    certain = float(betainc(a, b, x)) if x > 0 else 0.0
    mean = a / (a + b)
    reach = 12 * math.sqrt(mean * (1 - mean) / (a + b + 1))
    start, stop = max(abs(x), mean - reach), min(1.0, mean + reach)
    if start >= stop:
        return certain
    nodes, weights = _quadrature()
    t = start + (stop - start) * nodes
    density = np.exp(xlogy(a - 1, t) + xlog1py(b - 1, -t) - betaln(a, b))
    return certain + (stop - start) * float(weights @ (betainc(wins, losses + 1, (1 + x / t) / 2) * density))


@cache
def _quadrature() -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Gauss-Legendre nodes and weights on [0, 1]."""
    nodes, weights = np.polynomial.legendre.leggauss(64)
    return (nodes + 1) / 2, weights / 2


def _lower_limit(wins: int, losses: int, n: int, level: float) -> float:
    if losses == n:
        return -1.0
    # Searching only the verdict's side of 0 keeps the interval and the verdict in agreement.
    low, high = (0.0, 1.0) if p_at_most(0.0, wins, losses, n) <= level else (-1.0, 0.0)
    for _ in range(44):
        middle = (low + high) / 2
        if p_at_most(middle, wins, losses, n) <= level:
            low = middle
        else:
            high = middle
    return (low + high) / 2
