"""Tests of whether a metric's true mean lies on the passing side of one limit.

No method can prove that without a bound on the metric's bad side, because the episodes may not
have met a rare extreme value yet. An upper limit is tested as a lower limit on the negated
values, and `sign` is then -1.
"""

import math
from typing import NamedTuple

import numpy as np

from pytest_policyeval.base.formatting import number
from pytest_policyeval.gates.rate import episodes_for_rate
from pytest_policyeval.schema.bounds import Bounds
from pytest_policyeval.schema.metric_kinds import SHARE
from pytest_policyeval.stats import betting
from pytest_policyeval.stats.bootstrap import mean_interval
from pytest_policyeval.stats.intervals import rate_lower_bound
from pytest_policyeval.stats.paired.choice import are_all_equal
from pytest_policyeval.stats.sample_size import episodes_for_bet, episodes_for_mean
from pytest_policyeval.stats.samples import Sample

from .bounds import looks_like_a_rate

# With fewer units, an interval that rests on the observed variance is far too narrow.
FEWEST_TO_APPROXIMATE = 30
TAKEN_AS_A_RATE = "it was always 0 or 1, so it was taken to be a rate"
GIVE_BOUNDS = "For a guarantee, give the values that the metric can take, as bounds=(low,high)."


class MeanProof(NamedTuple):
    """The result of testing a mean against one limit.

    Attributes:
        holds: Whether the mean was shown to be on the passing side.
        finding: A sentence that gives the confidence bound, or says why there is none.
        needed: If it does not hold, the episodes that would settle it, or None if no number would.
        assumption: A clause on what was assumed. It is empty for a proof with a guarantee.
    """

    holds: bool
    finding: str
    needed: int | None = None
    assumption: str = ""


def approximation_caveat(assumption: str) -> str:
    """Return the sentences that say why a result has no guarantee, and how to get one."""
    return f"That is approximate: {assumption}. A rare extreme value would not show. {GIVE_BOUNDS}"


def prove_at_least(sample: Sample, limit: float, bounds: Bounds) -> MeanProof:
    """Test that the true mean is at least `limit`, with a guessed lower bound if none is known."""
    if bounds.low is not None:
        return _prove_above(sample, limit, bounds, sign=1)
    # A guess at a bound is of no use where it would grant the limit outright.
    if 0 < limit <= 1 and looks_like_a_rate(sample.values):
        return _prove_above(sample, limit, SHARE, sign=1)._replace(assumption=TAKEN_AS_A_RATE)
    if limit > 0 and sample.present.min() >= 0:
        proof = _prove_above(sample, limit, Bounds(low=0), sign=1)
        return proof._replace(assumption="it was never negative, so its lower bound was taken to be 0")
    return _approximate_above(sample, limit, sign=1)


def prove_at_most(sample: Sample, limit: float, bounds: Bounds) -> MeanProof:
    """Test that the true mean is at most `limit`, with a guessed upper bound if none is known."""
    if bounds.high is not None:
        return _prove_above(sample.negated(), -limit, bounds.negated(), sign=-1)
    if 0 <= limit < 1 and looks_like_a_rate(sample.values):
        proof = _prove_above(sample.negated(), -limit, SHARE.negated(), sign=-1)
        return proof._replace(assumption=TAKEN_AS_A_RATE)
    return _approximate_above(sample.negated(), -limit, sign=-1)


def _prove_above(sample: Sample, limit: float, bounds: Bounds, sign: int) -> MeanProof:
    """Test that the mean of values with a known lower bound is at least `limit`."""
    low, span = bounds.low, bounds.span
    assert low is not None
    if span and np.isin(sample.present, np.array(bounds)).all():
        return _prove_rate(sample, limit, low, span, sign)
    lower_end = betting.lower_bound(sample, low)
    finding = f"The {_side(sign)} bound of its mean is {number(_restore_sign(lower_end, sign))}."
    if lower_end >= limit:
        return MeanProof(True, finding)
    return MeanProof(False, finding, episodes_for_bet(sample, low, limit))


def _prove_rate(sample: Sample, limit: float, low: float, span: float, sign: int) -> MeanProof:
    """Test values that all lie on their two bounds as a rate, whose interval is tighter."""
    flags = sample.with_values((sample.values - low) / span)
    lower_end = low + span * rate_lower_bound(flags)
    upper_end = low + span * (1 - rate_lower_bound(flags.with_values(1 - flags.values)))
    ends = sorted(_restore_sign(end, sign) for end in (lower_end, upper_end))
    finding = f"The exact range is {number(ends[0])} to {number(ends[1])}."
    if lower_end >= limit:
        return MeanProof(True, finding)
    return MeanProof(False, finding, episodes_for_rate(flags, (limit - low) / span))


def _approximate_above(sample: Sample, limit: float, sign: int) -> MeanProof:
    """Test by the bootstrap that the mean of unbounded values is at least `limit`."""
    assumption = f"it has no known {_side(sign)} bound"
    if are_all_equal(sample):
        return MeanProof(False, "Its values are all equal, so they say nothing of its spread.", None, assumption)
    needed = episodes_to_approximate(sample, limit)
    if count_units(sample) < FEWEST_TO_APPROXIMATE:
        return MeanProof(False, too_few_units(sample), needed, assumption)
    lower_end = min(mean_interval(each)[0] for each in sample.with_and_without_copies())
    finding = f"The likely {_side(sign)} end of its mean is {number(_restore_sign(lower_end, sign))}."
    return MeanProof(lower_end >= limit, finding, needed, assumption)


def count_units(sample: Sample) -> int:
    """Count the distinct episodes, or the seeds where those are shared."""
    return len(sample.without_copies().units().totals)


def too_few_units(sample: Sample) -> str:
    units = "seeds" if sample.is_correlated else "values"
    return f"It takes {FEWEST_TO_APPROXIMATE} {units} to bound a mean."


def episodes_to_approximate(sample: Sample, limit: float) -> int | None:
    """Return the episodes after which an approximate interval of the mean would lie above `limit`."""
    units = sample.units()
    margin = float(sample.present.mean()) - limit
    deviation = float(np.std(units.totals / units.counts))
    units_needed = episodes_for_mean(margin, deviation)
    if units_needed is None:
        return None
    return math.ceil(max(units_needed, FEWEST_TO_APPROXIMATE) * float(units.counts.mean()))


def _restore_sign(value: float, sign: int) -> float:
    # Adding 0 turns a negative zero into a plain one.
    return sign * value + 0.0


def _side(sign: int) -> str:
    return "lower" if sign > 0 else "upper"
