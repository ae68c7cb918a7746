"""Which test compares two checkpoints, for each kind of sample. Values are gains: above 0, the policy did better."""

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
    """
    test = _compare(gains, span, yes_or_no, worse_level, level)
    if test.verdict == WORSE and not test.approximate and gains.distinct < len(gains.present):
        # Copies are no evidence of a loss either. But a task that mostly repeats itself must still be able to fail.
        distinct = _compare(gains.without_copies(), span, yes_or_no, worse_level, level)
        return replace(test, approximate=distinct.verdict != WORSE or distinct.approximate)
    return test


def _compare(gains: Sample, span: float | None, yes_or_no: bool, worse_level: float, level: float) -> PairedTest:
    if span is not None and yes_or_no and not gains.is_correlated:
        for_loss = _mcnemar(gains, span, worse_level, level)
        for_gain = _weakest([_mcnemar(reading, span, worse_level, level) for reading in gains.readings()])
        return _joined(for_gain, for_loss)
    for_loss = _loss_test(gains, span if yes_or_no else None, worse_level)
    if span is None:
        for_gain = _weakest([_sign_flips(reading, worse_level, level) for reading in gains.readings()])
        test = _joined(for_gain, for_loss)
        return replace(test, approximate=test.verdict in (BETTER, WORSE))
    low = betting.lower_bound(gains, -span, level)
    p_value = min(1.0, 2 * betting.p_value(gains, -span, 0.0))
    test = _joined(replace(for_loss, low=low, p_value=p_value), replace(for_loss, high=min(for_loss.high, span)))
    # Sign flips are exact for an unchanged policy, but not for another one with the same mean.
    approximate = test.verdict == WORSE and betting.p_value(gains.negated(), -span, 0.0) > worse_level
    return replace(test, approximate=approximate)


def has_too_few_seeds(gains: Sample, worse_level: float) -> bool:
    """Whether `worse` must be tested on the pooled episodes, as if they were independent."""
    return gains.is_correlated and len(gains.units().totals) < max(_FEWEST_SEEDS, fewest_pairs(worse_level))


def _loss_test(gains: Sample, two_valued_span: float | None, worse_level: float) -> PairedTest:
    if not has_too_few_seeds(gains, worse_level):
        return _sign_flips(gains, worse_level, LEVEL)
    episodes = replace(gains, shared_seeds=False)
    if two_valued_span is None:
        return _sign_flips(episodes, worse_level, LEVEL)
    return _mcnemar(episodes, two_valued_span, worse_level, LEVEL)


def _mcnemar(gains: Sample, span: float, worse_level: float, level: float) -> PairedTest:
    values = gains.present
    test = paired_test(int((values > 0).sum()), int((values < 0).sum()), len(values), worse_level, level)
    return replace(test, difference=test.difference * span, low=test.low * span, high=test.high * span)


def _sign_flips(gains: Sample, worse_level: float, level: float) -> PairedTest:
    units = gains.units()
    return sign_flip_test(units.totals, worse_level=worse_level, level=level, counts=units.counts)


def _weakest(tests: list[PairedTest]) -> PairedTest:
    return min(tests, key=lambda test: test.low)


def _joined(for_gain: PairedTest, for_loss: PairedTest) -> PairedTest:
    """Take the lower end from one test and the upper end from the other, and read the verdict off the interval."""
    difference = for_loss.difference
    p_value = for_gain.p_value if difference > 0 else for_loss.p_value
    return PairedTest(verdict_of(for_gain.low, for_loss.high), difference, for_gain.low, for_loss.high, p_value)


def are_all_equal(values: Sample) -> bool:
    """Whether the values differ only by rounding, and so say nothing of their spread."""
    present = values.present
    return math.isclose(np.min(present), np.max(present), rel_tol=1e-9, abs_tol=1e-12)
