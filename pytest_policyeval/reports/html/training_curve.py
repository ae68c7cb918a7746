"""This module computes the geometry of report.html's chart of a selection's or a bisection's checkpoints."""

from collections.abc import Sequence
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
    by_reward = isinstance(choice, Selection) and choice.by == BY_REWARD
    text = number if by_reward else percent
    scored = [each for each in choice.candidates if each.score is not None]
    values = [value for each in scored for value in (each.score, each.low, each.high) if value is not None]
    scale = Axis(min(values, default=0), max(values, default=1), []) if by_reward else Axis(0, 1, [])

    def height(value: float | None, otherwise: float | None = None) -> float:
        shown = otherwise if value is None else value
        return round(_BOTTOM_Y + (_TOP_Y - _BOTTOM_Y) * scale.share(shown or 0), 1)

    places, axis = _places(scored)
    marks = _marks(choice)
    points = [
        CurvePoint(
            each,
            axis.x(place),
            height(each.score),
            height(each.low, each.score),
            height(each.high, each.score),
            marks.get(each.checkpoint),
        )
        for each, place in zip(scored, places, strict=True)
    ]
    levels = [(height(value), text(value)) for value in (scale.low, scale.low / 2 + scale.high / 2, scale.high)]
    rows = []
    for each in choice.candidates:
        score = "-" if each.score is None else text(each.score)
        if each.low is not None and each.high is not None:
            score += f" [{text(each.low)}, {text(each.high)}]"
        rows.append((each, score))
    axis_name = "training step" if any(each.step is not None for each in scored) else "checkpoint"
    return TrainingCurve(axis, axis_name, "mean reward" if by_reward else "success rate", points, levels, rows)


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
