"""Sentences that several reports share."""

import math

from ..evaluation.results import Comparison, FailureGroup
from ..records.rows import Row
from ..records.text import counted
from ..stats.paired import NO_CLEAR_DIFFERENCE

NOT_RECORDED = "not recorded"


def number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def comparison_headline(comparison: Comparison) -> str:
    joint = "from" if comparison.verdict == NO_CLEAR_DIFFERENCE else "than"
    return f"{comparison.verdict} {joint} the baseline: {comparison}"


def comparison_caveat(comparison: Comparison) -> str | None:
    if comparison.verdict != NO_CLEAR_DIFFERENCE:
        return None
    drop = counted(math.ceil(-comparison.low * 100), "point")
    return f"That is not the same as equal: a drop of up to {drop} is possible."


def missed_phrase(group: FailureGroup) -> str:
    return (
        "had a simulation problem"
        if group.rows[0].problem
        else "missed " + " and ".join(f'"{name}"' for name in group.missed)
    )


def how_it_ended(row: Row) -> str:
    problem = f" ({row.problem})" if row.problem else ""
    duration = "" if row.duration is None else f" ({row.duration:.4g} s)"
    return f"{row.ending}{problem} after {counted(row.steps, 'step')}{duration}, reward {number(row.total_reward)}"
