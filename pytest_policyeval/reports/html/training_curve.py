"""This module computes the geometry of report.html's chart of a selection's or a bisection's checkpoints."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pytest_policyeval.base.formatting import number, percent
from pytest_policyeval.schema.choices import BY_REWARD, Bisection, Candidate, Selection

from .charts import Axis, Tick

# Pixels from the chart's top.
_TOP_Y, _BOTTOM_Y = 24, 190
# The share of the width that stays free at each end.
_MARGIN = 0.06
_MOST_TICKS = 5


class CurvePoint(NamedTuple):
    """One checkpoint. The coordinates are SVG's."""

    candidate: Candidate
    x: str
    y: float
    low_y: float
    high_y: float
    # Such as "chosen", if the report names it.
    mark: str | None


@dataclass(frozen=True)
class TrainingCurve:
    """The score of each checkpoint, over the steps of training or else over their order."""

    axis: Axis
    axis_name: str
    measure: str
    points: Sequence[CurvePoint]
    # The height and the label of each horizontal line.
    levels: Sequence[tuple[float, str]]
    # Each checkpoint with its score as text, also those that are not drawn.
    rows: Sequence[tuple[Candidate, str]]


def training_curve(choice: Selection | Bisection) -> TrainingCurve:
    """Return the chart of the checkpoints that a selection or a bisection scored."""
    scored = [each for each in choice.candidates if each.score is not None]
    as_text: Callable[[float], str]
    if isinstance(choice, Selection) and choice.by == BY_REWARD:
        measure, as_text, y_axis = "mean reward", number, _reward_axis(scored)
    else:
        measure, as_text, y_axis = "success rate", percent, Axis(0, 1, [])

    places, x_axis = _places(scored)
    marks = _marks(choice)
    points = []
    for candidate, place in zip(scored, places, strict=True):
        assert candidate.score is not None
        y = low_y = high_y = _y(y_axis, candidate.score)
        if candidate.low is not None:
            low_y = _y(y_axis, candidate.low)
        if candidate.high is not None:
            high_y = _y(y_axis, candidate.high)
        points.append(CurvePoint(candidate, x_axis.x(place), y, low_y, high_y, marks.get(candidate.checkpoint)))

    middle = y_axis.low / 2 + y_axis.high / 2
    levels = [(_y(y_axis, value), as_text(value)) for value in (y_axis.low, middle, y_axis.high)]
    rows = [(each, _score_text(each, as_text)) for each in choice.candidates]
    axis_name = "checkpoint"
    if any(each.step is not None for each in scored):
        axis_name = "training step"
    return TrainingCurve(x_axis, axis_name, measure, points, levels, rows)


def _reward_axis(candidates: Sequence[Candidate]) -> Axis:
    """Return the axis that holds every mean reward and its confidence interval."""
    values = []
    for each in candidates:
        values += [value for value in (each.score, each.low, each.high) if value is not None]
    return Axis(min(values, default=0), max(values, default=1), [])


def _y(axis: Axis, value: float) -> float:
    return round(_BOTTOM_Y + (_TOP_Y - _BOTTOM_Y) * axis.share(value), 1)


def _score_text(candidate: Candidate, as_text: Callable[[float], str]) -> str:
    text = "-"
    if candidate.score is not None:
        text = as_text(candidate.score)
    if candidate.low is not None and candidate.high is not None:
        text += f" [{as_text(candidate.low)}, {as_text(candidate.high)}]"
    return text


def _places(candidates: Sequence[Candidate]) -> tuple[list[float], Axis]:
    """Return where each checkpoint lies on the axis, and the axis. Those without a step follow the others."""
    steps = [each.step for each in candidates if each.step is not None]
    places: list[float] = list(steps)
    spacing = 1.0
    if len(set(steps)) > 1:
        spacing = (steps[-1] - steps[0]) / (len(steps) - 1)
    while len(places) < len(candidates):
        places.append(max(places, default=0) + spacing)
    labelled = steps or places
    low, high = min(places, default=0), max(places, default=1)
    axis = Axis(low - _MARGIN * (high - low), high + _MARGIN * (high - low), [])
    ticks: list[Tick] = []
    for place in labelled:
        if not ticks or axis.share(place) - axis.share(ticks[-1].value) >= 1 / _MOST_TICKS:
            ticks.append(Tick(place, f"{place:,.0f}"))
    return places, Axis(axis.low, axis.high, ticks)


def _marks(choice: Selection | Bisection) -> dict[str | None, str]:
    if isinstance(choice, Selection):
        return {choice.chosen: "chosen"}
    return {choice.last_good: "last good", choice.first_bad: "first bad"}
