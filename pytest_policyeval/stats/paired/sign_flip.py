"""The sign-flip test of a mean of paired differences, with the interval that matches it."""

import math

import numpy as np

from pytest_policyeval.schema.significance import LEVEL
from pytest_policyeval.stats.samples import Floats

from .mcnemar import PairedTest, verdict_of

_ALL_SUBSETS_UP_TO = 13
_RANDOM_SUBSETS = 9_999
# A strict level takes more subsets, so that it expects this many beyond it.
_IN_THE_TAIL = 10
_DRAWS_AT_ONCE = 4_000_000
# Where values repeat this often, it is quicker to draw how many of each a subset has.
_MANY_REPEATS = 200
# Relative to the largest difference. A subset that sums to 0 but for rounding is a tie.
_ROUNDING = 1e-12


def sign_flip_test(
    differences: Floats,
    higher_is_better: bool = True,
    worse_level: float = LEVEL,
    *,
    level: float = LEVEL,
    counts: Floats | None = None,
) -> PairedTest:
    """Flipping a subset's signs lowers the sum exactly when the subset's mean is above 0, so subset means are enough.

    Each end of the interval is at its own verdict's level, and is infinite where there are too few pairs for that.
    With `counts`, each difference is the sum of that many, whose signs flip together.
    """
    if counts is None:
        counts = np.ones(len(differences))
    subsets = max(_RANDOM_SUBSETS, math.ceil(_IN_THE_TAIL / worse_level))
    means = np.sort(_subset_means(differences, counts, subsets))
    means[np.abs(means) <= _ROUNDING * np.abs(differences).max()] = 0
    # The empty subset, which is the data as it is, counts among the outcomes.
    outcomes = len(means) + 1
    p_up = (1 + int((means <= 0).sum())) / outcomes
    p_down = (1 + int((means >= 0).sum())) / outcomes
    if higher_is_better:
        low, high = _lower_end(means, level), -_lower_end(-means[::-1], worse_level)
        verdict = verdict_of(low, high)
    else:
        low, high = _lower_end(means, worse_level), -_lower_end(-means[::-1], level)
        verdict = verdict_of(-high, -low)
    difference = float(differences.sum() / counts.sum())
    return PairedTest(verdict, difference, low, high, min(1.0, 2 * min(p_up, p_down)))


def _lower_end(sorted_means: Floats, level: float) -> float:
    rank = math.floor(level * (len(sorted_means) + 1) + 1e-9)
    return float(sorted_means[rank - 1]) if rank else -math.inf


def _subset_means(totals: Floats, counts: Floats, subsets: int) -> Floats:
    n = len(totals)
    if n <= _ALL_SUBSETS_UP_TO:
        every = np.arange(1, 2**n)[:, None] >> np.arange(n) & 1
        return np.asarray((every @ totals) / (every @ counts))
    rng = np.random.default_rng(0)
    kinds, repeats = np.unique(totals + 1j * counts, return_counts=True)
    by_kind = n >= _MANY_REPEATS * len(kinds)
    if by_kind:
        totals, counts = kinds.real, kinds.imag
    shape = (max(1, min(_RANDOM_SUBSETS, _DRAWS_AT_ONCE // len(totals))), len(totals))
    columns = np.column_stack([totals, counts])
    found: list[Floats] = []
    while sum(map(len, found)) < subsets:
        members = rng.binomial(repeats, 0.5, shape) if by_kind else rng.integers(2, size=shape, dtype=bool)
        sums, sizes = (members @ columns).T
        found.append(sums[sizes > 0] / sizes[sizes > 0])
    return np.concatenate(found)[:subsets]
