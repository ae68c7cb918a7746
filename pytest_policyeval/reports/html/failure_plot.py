"""This module lays out the plot of a policy's failures against the two conditions that best explain them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pytest_policyeval.reports.wording import conditions_phrase
from pytest_policyeval.results.failure_conditions import condition_region, ranked_conditions
from pytest_policyeval.results.summary import EvaluationSummary
from pytest_policyeval.schema.conditions.applied_by_task import Choice, Real
from pytest_policyeval.schema.conditions.base import Condition, Range, value_text
from pytest_policyeval.schema.episode_result import EpisodeResult

# More would hide each other, and make the page large.
_MAX_POINTS = 1_000
_MAX_LABELS = 5
# Episodes with one value are spread over this share of the distance to the next value.
_SPREAD = 0.6
# The multiples of these two, for x and for y, fill a square evenly, however many there are.
_SPREAD_STEPS = (0.7548776662, 0.5698402910)


class Label(NamedTuple):
    # From 0 at the axis's start to 1 at its end.
    share: float
    text: str


class PlotAxis(NamedTuple):
    title: str
    labels: Sequence[Label]
    # Where each episode lies, from 0 to 1.
    shares: Sequence[float]


class Point(NamedTuple):
    x: float
    y: float
    row: EpisodeResult
    title: str


@dataclass(frozen=True)
class FailurePlot:
    """A failure plot has a point for each episode. The failures come last, so that they are drawn on top."""

    x: PlotAxis
    y: PlotAxis
    points: Sequence[Point]
    # Whether the failures go with a condition beyond chance.
    stands_out: bool


def failure_plot(evaluation: EvaluationSummary) -> FailurePlot | None:
    """Return the plot, or None unless some episode failed and some condition varied."""
    plan, policy = evaluation.plan, evaluation.policy
    if policy.success is None or not policy.failure_groups:
        return None
    names = ranked_conditions(plan, policy)[:2]
    if not names:
        return None
    rows = policy.rows[:_MAX_POINTS]
    axes = [
        _condition_axis(name, plan.conditions[name], rows, step)
        for name, step in zip(names, _SPREAD_STEPS, strict=False)
    ]
    if len(axes) == 1:
        labels = [Label(0, "0"), Label(1, f"{len(rows) - 1:,}")]
        axes.append(PlotAxis("episode", labels, [number / (len(rows) - 1) for number in range(len(rows))]))
    x, y = axes
    points = []
    for across, up, row in zip(x.shares, y.shares, rows, strict=True):
        points.append(Point(across, up, row, f"episode {row.number}: {conditions_phrase(plan, row)}"))
    points.sort(key=lambda point: not point.row.success)
    return FailurePlot(x, y, points, stands_out=condition_region(plan, policy) is not None)


def _condition_axis(name: str, condition: Condition, rows: Sequence[EpisodeResult], spread_step: float) -> PlotAxis:
    title = name
    if condition.unit:
        title += f" ({condition.unit})"
    values = [row.conditions[name] for row in rows]
    if isinstance(condition, Choice):
        levels = list(condition.values)
        places = [levels.index(value) for value in values]
    else:
        assert isinstance(condition, Range)
        if not condition.is_whole or condition.high - condition.low > _MAX_POINTS:
            return _real_axis(title, condition, [float(value) for value in values])
        levels = list(range(int(condition.low), int(condition.high) + 1))
        places = [int(value) - int(condition.low) for value in values]
    shares = []
    for number, place in enumerate(places):
        offset = _SPREAD * (number * spread_step % 1 - 0.5)
        shares.append((place + 0.5 + offset) / len(levels))
    every = math.ceil(len(levels) / _MAX_LABELS)
    labels = [Label((place + 0.5) / len(levels), value_text(levels[place])) for place in range(0, len(levels), every)]
    return PlotAxis(title, labels, shares)


def _real_axis(title: str, condition: Range, values: Sequence[float]) -> PlotAxis:
    scale: Callable[[float], float] = float
    if isinstance(condition, Real) and condition.log:
        scale = math.log
    low, high = scale(condition.low), scale(condition.high)
    labels = [Label(0, value_text(condition.low)), Label(1, value_text(condition.high))]
    labels.insert(1, Label(0.5, value_text(condition.at(0.5))))
    return PlotAxis(title, labels, [(scale(value) - low) / (high - low) for value in values])
