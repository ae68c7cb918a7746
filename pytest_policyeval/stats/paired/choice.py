"""The choice of the test that compares two checkpoints, for each kind of sample.

Values are gains: above 0, the policy did better than the baseline.
"""

import math
from dataclasses import replace

import numpy as np

from pytest_policyeval.schema.significance import LEVEL, fewest_pairs
from pytest_policyeval.stats import betting
from pytest_policyeval.stats.samples import Sample

from .mcnemar import BETTER, WORSE, PairedTest, paired_test, verdict_of
from .sign_flip import sign_flip_test

# With fewer shared seeds, a test of the seeds can hardly say `worse`.
_FEWEST_SEEDS = 10


def compare_gains(
    gains: Sample, span: float | None, *, yes_or_no: bool, worse_level: float, level: float = LEVEL
) -> PairedTest:
    """Test for a gain at `level` and for a loss at `worse_level`. Each gives its end of the interval.

    Args:
        gains: The policy's value minus the baseline's, in each episode.
        span: The largest gain or loss that one episode can have, or None if that is not known.
        yes_or_no: Whether each side has only two values, `span` apart.
        worse_level: The one-sided significance level of `worse`.
        level: The one-sided significance level of `better`.
    """
    test = _compare(gains, span, yes_or_no, worse_level, level)
    if test.verdict == WORSE and not test.approximate and gains.distinct < len(gains.present):
        # Copies are no evidence of a loss either. But a task that mostly repeats itself must
        # still be able to fail, so the verdict stands and is only marked as approximate.
        distinct = _compare(gains.without_copies(), span, yes_or_no, worse_level, level)
        return replace(test, approximate=distinct.verdict != WORSE or distinct.approximate)
    return test


def _compare(gains: Sample, span: float | None, yes_or_no: bool, worse_level: float, level: float) -> PairedTest:
    if span is None:
        return _compare_unbounded(gains, worse_level, level)
    if yes_or_no and not gains.is_correlated:
        return _compare_two_valued(gains, span, worse_level, level)
    return _compare_bounded(gains, span, yes_or_no, worse_level, level)


def _compare_two_valued(gains: Sample, span: float, worse_level: float, level: float) -> PairedTest:
    """Use McNemar's exact test in both directions."""
    for_loss = _mcnemar(gains, span, worse_level, level)
    for_gain = [_mcnemar(each, span, worse_level, level) for each in gains.with_and_without_copies()]
    return _joined(_weakest(for_gain), for_loss)


def _compare_unbounded(gains: Sample, worse_level: float, level: float) -> PairedTest:
    """Use the sign-flip test. Without bounds, no verdict about a mean has a guarantee."""
    for_loss = _loss_test(gains, None, worse_level)
    for_gain = [_sign_flips(each, worse_level, level) for each in gains.with_and_without_copies()]
    test = _joined(_weakest(for_gain), for_loss)
    return replace(test, approximate=test.verdict in (BETTER, WORSE))


def _compare_bounded(gains: Sample, span: float, yes_or_no: bool, worse_level: float, level: float) -> PairedTest:
    """Use the betting test for a gain, and `_loss_test` for a loss."""
    for_loss = _loss_test(gains, span if yes_or_no else None, worse_level)
    low = betting.lower_bound(gains, -span, level)
    p_value = min(1.0, 2 * betting.p_value(gains, -span, 0.0))
    for_gain = replace(for_loss, low=low, p_value=p_value)
    test = _joined(for_gain, replace(for_loss, high=min(for_loss.high, span)))
    if test.verdict != WORSE:
        return test
    # Sign flips are exact for an unchanged policy, but not for another one with the same mean.
    p_worse = betting.p_value(gains.negated(), -span, 0.0)
    return replace(test, approximate=p_worse > worse_level)


def _has_too_few_seeds(gains: Sample, worse_level: float) -> bool:
    """Return whether `worse` must be tested on the pooled episodes, as if they were independent."""
    if not gains.is_correlated:
        return False
    return len(gains.units().totals) < max(_FEWEST_SEEDS, fewest_pairs(worse_level))


def _loss_test(gains: Sample, two_valued_span: float | None, worse_level: float) -> PairedTest:
    if not _has_too_few_seeds(gains, worse_level):
        return _sign_flips(gains, worse_level, LEVEL)
    episodes = replace(gains, shared_seeds=False)
    if two_valued_span is None:
        return _sign_flips(episodes, worse_level, LEVEL)
    return _mcnemar(episodes, two_valued_span, worse_level, LEVEL)


def _mcnemar(gains: Sample, span: float, worse_level: float, level: float) -> PairedTest:
    values = gains.present
    wins = int((values > 0).sum())
    losses = int((values < 0).sum())
    test = paired_test(wins, losses, len(values), worse_level, level)
    return replace(test, difference=test.difference * span, low=test.low * span, high=test.high * span)


def _sign_flips(gains: Sample, worse_level: float, level: float) -> PairedTest:
    units = gains.units()
    return sign_flip_test(units.totals, worse_level=worse_level, level=level, counts=units.counts)


def _weakest(tests: list[PairedTest]) -> PairedTest:
    return min(tests, key=lambda test: test.low)


def _joined(for_gain: PairedTest, for_loss: PairedTest) -> PairedTest:
    """Take the interval's lower end from one test and its upper end from the other."""
    difference = for_loss.difference
    p_value = for_gain.p_value if difference > 0 else for_loss.p_value
    verdict = verdict_of(for_gain.low, for_loss.high)
    return PairedTest(verdict, difference, for_gain.low, for_loss.high, p_value)


def are_all_equal(values: Sample) -> bool:
    """Return whether the values differ only by rounding, so that their variance is unknown."""
    present = values.present
    return math.isclose(np.min(present), np.max(present), rel_tol=1e-9, abs_tol=1e-12)
