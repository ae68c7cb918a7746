"""Evaluations that run the same seeds may go alike on each. Pooled, they then hold less evidence than they count."""

import math

import numpy as np
from numpy.typing import NDArray


def overlap(values: NDArray[np.float64]) -> float:
    """How many episodes are worth one independent one: Kish's design effect, with each seed as a cluster.

    `values` is (evaluations, seeds), and NaN where absent. Within two standard errors of 1, it is 1.
    """
    if len(values) == 1:
        return 1.0
    present = ~np.isnan(values)
    means = np.where(present, values, 0).sum(axis=1, keepdims=True) / present.sum(axis=1, keepdims=True).clip(1)
    # The mean of equal values may miss them by a last bit, which would look alike on every seed.
    residuals = np.where(present & ~np.isclose(values, means, rtol=1e-12, atol=0), values - means, 0)
    if not (apart := float(np.square(residuals).sum())):
        return 1.0
    effect = float(np.square(residuals.sum(axis=0)).sum()) / apart
    return effect if effect > 1 + 2 * math.sqrt(2 / values.shape[1]) else 1.0


def thinned_rate(count: int, n: int, effect: float) -> tuple[int, int]:
    """The independent episodes that `count` of `n` are worth, rounded against a high rate."""
    return math.floor(count / effect), math.ceil(n / effect)


def thinned_pairs(wins: int, losses: int, n: int, effect: float) -> tuple[int, int, int]:
    """The same for a comparison, rounded against the policy."""
    wins, losses = math.floor(wins / effect), math.ceil(losses / effect)
    return wins, losses, max(math.ceil(n / effect), wins + losses)


def pooled_pairs(changes: NDArray[np.float64]) -> tuple[int, int, int]:
    """The independent wins, losses and pairs that (evaluations, seeds) of 1, 0 and -1 are worth, to the nearest."""
    effect = overlap(changes)
    wins, losses, n = (round(int(count) / effect) for count in ((changes > 0).sum(), (changes < 0).sum(), changes.size))
    return wins, losses, max(n, wins + losses)


def widened(mean: float, limit: float, effect: float) -> float:
    """One end of a mean's interval."""
    return limit if effect == 1 else mean + (limit - mean) * math.sqrt(effect)
