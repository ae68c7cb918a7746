"""Sequential tests for a suite, which stop only after a round: one episode of each evaluation.

They get a fifth of the significance level. A suite that runs all its episodes takes the
fixed-size test, with the rest of the level.
"""

import math
from collections.abc import Iterable

import numpy as np

from pytest_policyeval.schema.significance import EARLY_SHARE, LEVEL
from pytest_policyeval.stats.betting import STAKES, log_factors
from pytest_policyeval.stats.paired.mcnemar import BETTER, NO_CLEAR_DIFFERENCE, WORSE
from pytest_policyeval.stats.samples import Sample

from .evaluation import WITHIN_TOLERANCE


class RunningBet:
    """An anytime-valid test of whether values that are never below `low` have a mean above `mean`.

    If they do not, the average wealth over the stakes is not expected to grow, so Ville's
    inequality bounds the probability that it ever reaches the threshold.
    """

    def __init__(self, low: float, mean: float, level: float) -> None:
        self._low = low
        self._mean = mean
        self._threshold = 1 / (EARLY_SHARE * level)
        self._log_wealths = np.zeros(len(STAKES))

    def update(self, one_round: Sample) -> bool:
        """Add a round, and return whether the result is now significant."""
        self._log_wealths += log_factors(one_round.units(), self._low, self._mean).sum(axis=1)
        # The cap keeps the sum finite, and one wealth that reaches it is enough for the threshold.
        capped = np.minimum(self._log_wealths, math.log(2 * self._threshold * len(STAKES)))
        return bool(np.exp(capped).mean() >= self._threshold)


class RunningProof:
    """A running bet that must be won both on all episodes and on the distinct ones."""

    def __init__(self, low: float, mean: float) -> None:
        self._on_all = RunningBet(low, mean, LEVEL)
        self._on_distinct = RunningBet(low, mean, LEVEL)

    def update(self, one_round: Sample) -> bool:
        shown_on_all = self._on_all.update(one_round)
        shown_on_distinct = self._on_distinct.update(one_round.without_copies())
        return shown_on_all and shown_on_distinct


def follow_suite_pairs(rounds: Iterable[Sample], worse_level: float, tolerance: float | None = None) -> str:
    """Read rounds of 1, 0 and -1 until there is a verdict.

    With a tolerance, `within tolerance` takes the place of `better`.
    """
    gain = RunningProof(-1, -(tolerance or 0))
    loss = RunningBet(-1, 0, worse_level)
    for one_round in rounds:
        if gain.update(one_round):
            return BETTER if tolerance is None else WITHIN_TOLERANCE
        if loss.update(one_round.negated()):
            return WORSE
    return NO_CLEAR_DIFFERENCE


def follow_suite_rate(rounds: Iterable[Sample], rate: float) -> bool | None:
    """Read rounds of 1 and 0 until the true rate is significantly above `rate`, or below it.

    Returns:
        Whether it is above, or None if the rounds ran out.
    """
    above = RunningProof(0, rate)
    below = RunningBet(-1, -rate, LEVEL)
    for one_round in rounds:
        if above.update(one_round):
            return True
        if below.update(one_round.negated()):
            return False
    return None
