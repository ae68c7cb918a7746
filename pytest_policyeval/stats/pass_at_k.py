"""The chance of at least one success in k tries."""

import math
from collections.abc import Iterable
from statistics import fmean


def pass_at_k(successes: int, n: int, k: int) -> float:
    """Return the probability that `k` of `n` episodes, drawn without replacement, hold a success.

    It needs 1 <= k <= n.
    """
    draws = math.comb(n, k)
    return (draws - math.comb(n - successes, k)) / draws


def mean_pass_at_k(tasks: Iterable[tuple[int, int]], k: int) -> float:
    """Average pass@k over tasks, each given as (successes, n). Every task weighs the same."""
    return fmean(pass_at_k(successes, n, k) for successes, n in tasks)
