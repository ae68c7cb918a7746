"""Fisher's exact test of two counts in independent episodes."""

from math import comb

from pytest_policyeval.schema.significance import LEVEL


def is_more_frequent(count: int, other_count: int, episodes: int) -> bool:
    """Return whether one count is significantly above another. Each is out of this many episodes."""
    total = count + other_count
    as_uneven = sum(comb(episodes, first) * comb(episodes, total - first) for first in range(count, total + 1))
    return as_uneven / comb(2 * episodes, total) <= LEVEL
