"""This module words each sweep's lines, which the terminal, summary.md and report.html share."""

from typing import NamedTuple

from pytest_policyeval.base.formatting import counted
from pytest_policyeval.results.sweeps.result import SweepResult
from pytest_policyeval.results.sweeps.wording import title, where_it_holds, where_it_is_worse
from pytest_policyeval.schema.conditions.base import value_text


class SweepLines(NamedTuple):
    """What a short report says of one sweep."""

    # Such as "push: holds 90% up to 140 N (baseline 180 N)".
    headline: str
    # What was run.
    scope: str
    # Where the policy is worse than the baseline, if it is.
    worse: str | None


def sweep_lines(sweep: SweepResult) -> SweepLines:
    findings = "with no rule, there is no success rate"
    if sweep.policy.success:
        findings = "; ".join(where_it_holds(sweep, rate) for rate in sweep.rates)
    return SweepLines(f"{title(sweep)}: {findings}", _scope(sweep), _worse(sweep))


def _scope(sweep: SweepResult) -> str:
    values = sweep.plan.values
    swept = counted(len(values), "value")
    if sweep.plan.is_ordered and len(values) > 1:
        swept += f" from {value_text(values[0])} to {sweep.condition.text(values[-1])}"
    return f"swept at {swept}, with {counted(sweep.plan.episodes, 'episode')} at each"


def _worse(sweep: SweepResult) -> str | None:
    places = where_it_is_worse(sweep)
    if places is None:
        return None
    if sweep.comparison and sweep.comparison.approximate:
        places += " (approximate)"
    return f"worse than the baseline {places}"
