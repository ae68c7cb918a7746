"""Sentences that several reports share."""

import math

from ..evaluation.cost import Cost
from ..evaluation.results import Comparison, FailureGroup, Result
from ..evaluation.summary import EvaluationSummary
from ..records.rows import Row
from ..records.text import counted, number
from ..stats.paired import NO_CLEAR_DIFFERENCE

NOT_RECORDED = "not recorded"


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


def shown_metrics(evaluation: EvaluationSummary) -> list[str]:
    """Without stages, progress only repeats the success rate, and the speed only the time."""
    repeats = () if evaluation.setup.task.has_stages else ("progress", "execution_speed")
    return [name for name in evaluation.metric_names if name not in repeats]


def metric_range(result: Result, name: str) -> str:
    """The mean with its interval, and how many episodes have it where some do not."""
    if (mean := result.metrics.get(name)) is None:
        return "-"
    span = "" if mean.low == mean.high else f" [{number(mean.low)}, {number(mean.high)}]"
    return f"{number(mean.mean)}{span}" + (f" n={mean.n:,}" if mean.n < len(result.rows) else "")


def cost_phrase(cost: Cost) -> str:
    parts = [f"{cost.wall_s:,.2f} s"]
    if cost.latency_median_s is not None and cost.latency_p99_s is not None:
        parts.append(f"{cost.latency_median_s * 1000:.3g} ms a call (99%: {cost.latency_p99_s * 1000:.3g} ms)")
    tokens = {"prompt": cost.prompt_tokens, "completion": cost.completion_tokens, "cached": cost.cached_tokens}
    parts += [f"{count:,} {kind} tokens" for kind, count in tokens.items() if count is not None]
    return ", ".join([*parts, *([] if cost.dollars is None else [f"${number(cost.dollars)}"])])
