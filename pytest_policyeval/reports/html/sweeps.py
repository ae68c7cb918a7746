"""This module computes the geometry of each sweep's chart in report.html, which is SVG and needs no script."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pytest_policyeval.results.result import Rate
from pytest_policyeval.results.sweeps.result import SweepResult
from pytest_policyeval.schema.conditions.applied_by_task import Real
from pytest_policyeval.schema.conditions.base import Value, value_text

from .charts import Axis, Tick

# Pixels from the chart's top.
_FULL_Y, _ZERO_Y = 10, 190
# The share of the width that stays free at each end, so that no point lies on the edge.
_MARGIN = 0.04
# The width of one character of a label, as a share of the narrowest chart.
_CHARACTER_WIDTH = 0.028
_LABEL_CHARACTERS = 12


class Point(NamedTuple):
    """One side's success rate at one value. The coordinates are SVG's."""

    value: Value
    success: Rate
    x: str
    y: float
    low_y: float
    high_y: float


class Band(NamedTuple):
    """An envelope, from its least value to its greatest."""

    role: str
    x: str
    end_x: str
    width: str


@dataclass(frozen=True)
class SweepChart:
    """A sweep's curves, with the envelopes at one rate."""

    axis: Axis
    # By role.
    curves: Mapping[str, Sequence[Point]]
    bands: Sequence[Band]
    # The height of each rate that was asked for.
    rate_ys: Mapping[float, float]
    # None if the nominal value is outside the sweep.
    nominal_x: str | None
    # The places of the values at which the policy is worse.
    worse_xs: Sequence[str]


def sweep_chart(sweep: SweepResult) -> SweepChart:
    """Return the chart of a sweep that has success rates. Its bands are the envelopes at the strictest rate."""
    places = _places(sweep)
    axis = _axis(sweep, places)
    xs = {value: axis.x(place) for value, place in places.items()}
    curves = {}
    bands = []
    for role, curve in sweep.curves.items():
        rates = curve.success.items()
        curves[role] = [
            Point(value, rate, xs[value], _y(rate.rate), _y(rate.low), _y(rate.high)) for value, rate in rates
        ]
        if envelope := curve.envelope(max(sweep.rates)):
            width = axis.share(places[envelope.high]) - axis.share(places[envelope.low])
            bands.append(Band(role, xs[envelope.low], xs[envelope.high], f"{width:.2%}"))
    worse_xs = []
    if sweep.comparison:
        worse_xs = [xs[value] for value in sweep.comparison.worse_at]
    rate_ys = {asked.rate: _y(asked.rate) for asked in sweep.rates}
    return SweepChart(axis, curves, bands, rate_ys, xs.get(sweep.condition.nominal), worse_xs)


def _y(rate: float) -> float:
    return round(_ZERO_Y + (_FULL_Y - _ZERO_Y) * rate, 1)


def _places(sweep: SweepResult) -> dict[Value, float]:
    """Return where on the axis each swept value lies, and the nominal one if it is among or between them."""
    values = list(sweep.plan.values)
    if not sweep.plan.is_ordered:
        return {value: float(index) for index, value in enumerate(values)}
    condition = sweep.condition
    lowest = float(values[0])
    if lowest <= float(condition.nominal) <= float(values[-1]):
        values.append(condition.nominal)
    if isinstance(condition, Real) and condition.log and lowest > 0:
        return {value: math.log(float(value)) for value in values}
    return {value: float(value) for value in values}


def _axis(sweep: SweepResult, places: Mapping[Value, float]) -> Axis:
    """Return the axis, with every swept value labelled that has room on a narrow screen."""
    low, high = min(places.values()), max(places.values())
    margin = (high / 2 - low / 2) * 2 * _MARGIN
    if not sweep.plan.is_ordered:
        margin = 0.5
    axis = Axis(low - margin, high + margin, [])
    labels = {value: _label(value) for value in sweep.plan.values}
    room = (max(map(len, labels.values())) + 1) * _CHARACTER_WIDTH
    ticks: list[Tick] = []
    for value, label in labels.items():
        if not ticks or axis.share(places[value]) - axis.share(ticks[-1].value) >= room:
            ticks.append(Tick(places[value], label))
    return Axis(axis.low, axis.high, ticks)


def _label(value: Value) -> str:
    text = value_text(value)
    if isinstance(value, str) and len(text) > _LABEL_CHARACTERS:
        return f"{text[: _LABEL_CHARACTERS - 1]}…"
    return text
