"""Whether a metric's true mean lies on the right side of one limit.

No method can prove that without a bound on the metric's bad side: the episodes may not have met the rare disaster yet.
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

# With fewer units, an interval that rests on the values' own spread is far too narrow.
FEWEST_TO_APPROXIMATE = 30
TAKEN_AS_A_RATE = "it was always 0 or 1, so it was taken to be a rate"


class MeanProof(NamedTuple):
    holds: bool
    # A sentence.
    finding: str
    # Where it does not hold: the episodes that would settle it, or None if no number would.
    needed: int | None = None
    # A clause on what was taken for granted. It is empty for a proof with a guarantee.
    assumption: str = ""


def prove_at_least(sample: Sample, limit: float, bounds: Bounds) -> MeanProof:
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
    if bounds.high is not None:
        return _prove_above(sample.negated(), -limit, bounds.negated(), sign=-1)
    if 0 <= limit < 1 and looks_like_a_rate(sample.values):
        return _prove_above(sample.negated(), -limit, SHARE.negated(), sign=-1)._replace(assumption=TAKEN_AS_A_RATE)
    return _approximate_above(sample.negated(), -limit, sign=-1)


def _prove_above(sample: Sample, limit: float, bounds: Bounds, sign: int) -> MeanProof:
    """`sign` is -1 where the values, the limit and the bounds were negated."""
    low, span = bounds.low, bounds.span
    assert low is not None
    if span and np.isin(sample.present, np.array(bounds)).all():
        return _prove_rate(sample, limit, low, span, sign)
    shown = betting.lower_bound(sample, low)
    finding = f"The {_side(sign)} bound of its mean is {number(sign * shown + 0.0)}."
    if shown >= limit:
        return MeanProof(True, finding)
    return MeanProof(False, finding, episodes_for_bet(sample, low, limit))


def _prove_rate(sample: Sample, limit: float, low: float, span: float, sign: int) -> MeanProof:
    """Values that all lie on their two bounds get the bound of a rate, which is tighter."""
    flags = sample.with_values((sample.values - low) / span)
    shown = low + span * rate_lower_bound(flags)
    other_end = low + span * (1 - rate_lower_bound(flags.with_values(1 - flags.values)))
    ends = sorted(sign * end + 0.0 for end in (shown, other_end))
    finding = f"The exact range is {number(ends[0])} to {number(ends[1])}."
    if shown >= limit:
        return MeanProof(True, finding)
    return MeanProof(False, finding, episodes_for_rate(flags, (limit - low) / span))


def _approximate_above(sample: Sample, limit: float, sign: int) -> MeanProof:
    assumption = f"it has no known {_side(sign)} bound"
    if are_all_equal(sample):
        return MeanProof(False, "Its values are all equal, so they say nothing of its spread.", None, assumption)
    needed = episodes_to_approximate(sample, limit)
    if count_units(sample) < FEWEST_TO_APPROXIMATE:
        return MeanProof(False, too_few_units(sample), needed, assumption)
    shown = min(mean_interval(reading)[0] for reading in sample.readings())
    finding = f"The likely {_side(sign)} end of its mean is {number(sign * shown + 0.0)}."
    return MeanProof(shown >= limit, finding, needed, assumption)


def count_units(sample: Sample) -> int:
    """Count the distinct episodes, or the seeds where those are shared."""
    return len(sample.without_copies().units().totals)


def too_few_units(sample: Sample) -> str:
    return f"It takes {FEWEST_TO_APPROXIMATE} {'seeds' if sample.is_correlated else 'values'} to bound a mean."


def episodes_to_approximate(sample: Sample, limit: float) -> int | None:
    """Return the episodes after which an approximate interval of the mean would lie above `limit`."""
    units = sample.units()
    needed = episodes_for_mean(float(sample.present.mean()) - limit, float(np.std(units.totals / units.counts)))
    return needed and math.ceil(max(needed, FEWEST_TO_APPROXIMATE) * units.counts.mean())


def _side(sign: int) -> str:
    return "lower" if sign > 0 else "upper"
