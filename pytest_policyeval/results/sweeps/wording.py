"""The phrases about a sweep that gates and reports share."""

from collections.abc import Collection
from itertools import groupby

from pytest_policyeval.base.formatting import percent
from pytest_policyeval.schema.conditions.base import Value, value_text
from pytest_policyeval.schema.conditions.sweep import SAMPLED, EnvelopeRate
from pytest_policyeval.schema.plan import BASELINE, POLICY

from .curve import Envelope
from .result import SweepResult


def title(sweep: SweepResult) -> str:
    """Return the condition's name, with what became of the others unless they were nominal."""
    plan = sweep.plan
    conditions = sweep.evaluation.conditions
    details = [f"{name} at {conditions[name].text(value)}" for name, value in sweep.fixed.items()]
    if plan.others == SAMPLED and len(conditions) > len(sweep.fixed) + 1:
        details.append("others sampled")
    if not details:
        return plan.name
    return f"{plan.name} ({', '.join(details)})"


def listed(sweep: SweepResult, values: Collection[Value]) -> str:
    """List some swept values, with three or more neighbours as a range, as in "40 N, 80 to 120 N"."""
    text = sweep.condition.text
    parts = []
    for is_listed, group in groupby(sweep.plan.values, key=lambda value: value in values):
        run = list(group)
        if is_listed and len(run) > 2 and sweep.plan.is_ordered:
            parts.append(f"{value_text(run[0])} to {text(run[-1])}")
        elif is_listed:
            parts += map(text, run)
    return ", ".join(parts)


def where_it_holds(sweep: SweepResult, asked: EnvelopeRate, role: str = POLICY) -> str:
    """Return a phrase such as "holds 90% up to 140 N (baseline 180 N)"."""
    rate = percent(asked.rate)
    if asked.proven:
        rate = f"a proven {rate}"
    extent = _extent(sweep, asked, role)
    if extent is not None:
        phrase = f"holds {rate} {extent}"
    elif sweep.plan.is_ordered:
        phrase = f"misses {rate} even at {sweep.condition.text(sweep.mildest(sweep.plan.values))}"
    else:
        phrase = f"holds {rate} at no value"
    if role == BASELINE or sweep.baseline is None:
        return phrase
    other = _extent(sweep, asked, BASELINE)
    if other is None:
        return f"{phrase} (baseline: none)"
    if extent is not None and extent.startswith("up to "):
        other = other.removeprefix("up to ")
    return f"{phrase} (baseline {other})"


def _extent(sweep: SweepResult, asked: EnvelopeRate, role: str) -> str | None:
    """Return words such as "up to 140 N", or None if the rate holds nowhere."""
    curve = sweep.curves[role]
    if sweep.plan.is_ordered:
        envelope = curve.envelope(asked)
        return envelope and _span(sweep, envelope)
    holding = curve.holding(asked)
    if not holding:
        return None
    return f"at {listed(sweep, holding)}"


def _span(sweep: SweepResult, envelope: Envelope) -> str:
    high = sweep.condition.text(envelope.high)
    if envelope.low == envelope.high:
        return f"only at {high}"
    if envelope.low == 0 == sweep.condition.nominal:
        return f"up to {high}"
    return f"from {value_text(envelope.low)} to {high}"


def where_it_is_worse(sweep: SweepResult) -> str | None:
    """Return words such as "at 160 N and over the whole curve", or None if the policy is not clearly worse."""
    comparison = sweep.comparison
    if comparison is None or not comparison.is_worse:
        return None
    places = []
    if comparison.worse_at:
        places.append(f"at {listed(sweep, comparison.worse_at)}")
    if comparison.worse_overall:
        places.append("over the whole curve")
    return " and ".join(places)
