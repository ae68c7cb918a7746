"""The sign-flip test of a mean of paired differences, with the interval that matches it."""

import math

import numpy as np
from numpy.typing import NDArray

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
# A subset whose mean is below this share of the largest difference is a tie, up to rounding.
_ROUNDING = 1e-12


def sign_flip_test(
    differences: Floats,
    *,
    worse_level: float = LEVEL,
    level: float = LEVEL,
    counts: Floats | None = None,
) -> PairedTest:
    """Test whether the mean of paired differences is 0.

    Flipping a subset's signs lowers the sum exactly when the subset's mean is above 0, so the
    test needs only the means of subsets. Each end of the interval is at its own verdict's level,
    and is infinite if there are too few pairs for that level.

    Args:
        differences: The policy's value minus the baseline's, for each independent unit. Above 0 is a gain.
        worse_level: The one-sided significance level of `worse`.
        level: The one-sided significance level of `better`.
        counts: How many values each difference is the sum of. Their signs flip together.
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
    low = _lower_end(means, level)
    high = _upper_end(means, worse_level)
    difference = float(differences.sum() / counts.sum())
    return PairedTest(verdict_of(low, high), difference, low, high, min(1.0, 2 * min(p_up, p_down)))


def _lower_end(sorted_means: Floats, level: float) -> float:
    rank = math.floor(level * (len(sorted_means) + 1) + 1e-9)
    if rank == 0:
        return -math.inf
    return float(sorted_means[rank - 1])


def _upper_end(sorted_means: Floats, level: float) -> float:
    return -_lower_end(-sorted_means[::-1], level)


def _subset_means(totals: Floats, counts: Floats, subsets: int) -> Floats:
    """Return the mean of every non-empty subset, or of `subsets` random ones if there are too many."""
    n = len(totals)
    if n > _ALL_SUBSETS_UP_TO:
        return _random_subset_means(totals, counts, subsets)
    # The bits of each number say which units are in one subset.
    members = (np.arange(1, 2**n)[:, None] >> np.arange(n)) & 1
    return np.asarray((members @ totals) / (members @ counts))


def _random_subset_means(totals: Floats, counts: Floats, subsets: int) -> Floats:
    rng = np.random.default_rng(0)
    # A complex number lets np.unique compare both fields.
    unique, repeats = np.unique(totals + 1j * counts, return_counts=True)
    mostly_repeats = len(totals) >= _MANY_REPEATS * len(unique)
    if mostly_repeats:
        totals, counts = unique.real, unique.imag
    subsets_at_once = max(1, min(_RANDOM_SUBSETS, _DRAWS_AT_ONCE // len(totals)))
    shape = (subsets_at_once, len(totals))
    columns = np.column_stack([totals, counts])
    means: list[Floats] = []
    while sum(map(len, means)) < subsets:
        members: NDArray[np.int64] | NDArray[np.bool_]
        if mostly_repeats:
            members = rng.binomial(repeats, 0.5, shape)
        else:
            members = rng.integers(2, size=shape, dtype=bool)
        sums, sizes = (members @ columns).T
        means.append(sums[sizes > 0] / sizes[sizes > 0])
    return np.concatenate(means)[:subsets]
