"""The sign-flip test of a mean of paired differences, with the interval that matches it."""

import math

import numpy as np
from numpy.typing import NDArray

from ..records.levels import LEVEL
from .paired import BETTER, NO_CLEAR_DIFFERENCE, WORSE, PairedTest

_ALL_SUBSETS_UP_TO = 13
_RANDOM_SUBSETS = 9_999
# A strict level takes more subsets, so that it expects this many beyond it.
_IN_THE_TAIL = 10
_DRAWS_AT_ONCE = 4_000_000


def sign_flip_test(
    differences: NDArray[np.float64], higher_is_better: bool = True, worse_level: float = LEVEL
) -> PairedTest:
    """Flipping a subset's signs lowers the sum exactly when the subset's mean is above 0, so subset means are enough.

    With fewer than six pairs, the interval has no ends.
    """
    means = np.sort(_subset_means(differences, max(_RANDOM_SUBSETS, math.ceil(_IN_THE_TAIL / worse_level))))
    # The empty subset, which is the data as it is, counts among the outcomes.
    outcomes = len(means) + 1
    p_up, p_down = ((1 + int(count.sum())) / outcomes for count in (means <= 0, means >= 0))
    rank = math.floor(LEVEL * outcomes + 1e-9)
    low, high = (float(means[rank - 1]), float(means[-rank])) if rank else (-math.inf, math.inf)
    verdict = NO_CLEAR_DIFFERENCE if low <= 0 <= high else BETTER if (low > 0) == higher_is_better else WORSE
    if verdict == WORSE and min(p_up, p_down) > worse_level + 1e-12:
        verdict = NO_CLEAR_DIFFERENCE
    return PairedTest(verdict, float(differences.mean()), low, high, min(1.0, 2 * min(p_up, p_down)))


def _subset_means(values: NDArray[np.float64], subsets: int) -> NDArray[np.float64]:
    n = len(values)
    if n <= _ALL_SUBSETS_UP_TO:
        every = np.arange(1, 2**n)[:, None] >> np.arange(n) & 1
        return np.asarray(every @ values / every.sum(axis=1))
    rng, found, count = np.random.default_rng(0), [], 0
    while count < subsets:
        members = rng.integers(2, size=(max(1, min(_RANDOM_SUBSETS, _DRAWS_AT_ONCE // n)), n), dtype=bool)
        members = members[members.any(axis=1)]
        found.append(members @ values / members.sum(axis=1))
        count += len(members)
    return np.asarray(np.concatenate(found)[:subsets])
