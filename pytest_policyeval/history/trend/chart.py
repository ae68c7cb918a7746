"""This module draws one quantity of a series as SVG.

Horizontal positions are percentages, so a chart fills any width and its text keeps its size.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple
from xml.etree.ElementTree import Element

from pytest_policyeval.base.formatting import number, printable
from pytest_policyeval.history.table.as_text import metric_cell
from pytest_policyeval.reports.columns import display_width
from pytest_policyeval.reports.html.charts import Axis, Tick, rate_axis

from .elements import add, add_link
from .series import Point, Series

# Lengths are in pixels, and y grows downward.
_TOP = 26
_BOTTOM = 196
_HEIGHT = 228
_LEFT_MARGIN = 64
# A chart with more runs than fit at this distance scrolls.
_MIN_RUN_WIDTH = 12
_CHARACTER_WIDTH = 7.5
_MAX_LABEL_CHARACTERS = 18
# Each kind of screen has its own set of labels, for a plot of at least this width.
_PLOT_WIDTHS = {"narrow": 260, "wide": 720}


class _Estimate(NamedTuple):
    value: float
    # The ends of its 95% confidence interval. This is empty if it has none.
    interval: tuple[float, ...]
    text: str


def add_success_chart(parent: Element, series: Series, links: Mapping[str, str]) -> None:
    """Draw the success rate in each run that had a rule. `links` has each run's address by its id."""
    estimates = {}
    for index, point in enumerate(series.points):
        if rate := point.row.success:
            estimates[index] = _Estimate(rate.rate, _interval(rate.low, rate.high), str(rate))
    _add_chart(parent, "Success rate", series.points, estimates, rate_axis(), links)


def add_metric_chart(parent: Element, series: Series, name: str, links: Mapping[str, str]) -> None:
    """Draw a metric's mean in each run that has it. `links` has each run's address by its id."""
    estimates = {}
    for index, point in enumerate(series.points):
        if mean := point.row.metrics.get(name):
            estimates[index] = _Estimate(mean.mean, _interval(mean.low, mean.high), metric_cell(point.row, name))
    values = [value for estimate in estimates.values() for value in (estimate.value, *estimate.interval)]
    low, high = min(values), max(values)
    ticks = [Tick(value, number(value)) for value in sorted({low, low / 2 + high / 2, high})]
    _add_chart(parent, f"Mean {name}", series.points, estimates, Axis(low, high, ticks), links)


def _interval(low: float | None, high: float | None) -> tuple[float, ...]:
    if low is None or high is None or math.isnan(low):
        return ()
    return low, high


def _add_chart(
    parent: Element,
    title: str,
    points: Sequence[Point],
    estimates: Mapping[int, _Estimate],
    axis: Axis,
    links: Mapping[str, str],
) -> None:
    count = len(points)
    figure = add(parent, "figure", class_="card")
    add(figure, "figcaption", title)
    frame = add(add(figure, "div", class_="scrolls"), "div", class_="plot", style=f"padding-left: {_LEFT_MARGIN}px")
    svg = add(frame, "svg", width="100%", height=_HEIGHT, style=f"min-width: {count * _MIN_RUN_WIDTH}px")
    for tick in axis.ticks:
        y = _y(axis, tick.value)
        add(svg, "line", class_="grid", x1=0, x2="100%", y1=y, y2=y)
        add(svg, "text", tick.label, x=-8, y=y, dy=4, text_anchor="end")
    _add_labels(svg, points)
    _add_lines(svg, points, estimates, axis)
    for index, estimate in estimates.items():
        point = points[index]
        _add_point(add_link(svg, links.get(point.side.run_id)), point, estimate, _x(index, count), axis)


def _add_lines(svg: Element, points: Sequence[Point], estimates: Mapping[int, _Estimate], axis: Axis) -> None:
    """Join neighbours that are in a known order and can be compared, and mark each change."""
    count = len(points)
    for index, (before, after) in enumerate(pairwise(points), 1):
        if after.changes.found:
            x = _x(index - 0.5, count)
            mark = add(svg, "g", class_="change")
            add(mark, "title", "Changed: " + "; ".join(after.changes.found))
            add(mark, "line", x1=x, x2=x, y1=_TOP - 6, y2=_BOTTOM)
            add(mark, "text", "≠", x=x, y=_TOP - 10, text_anchor="middle")
        elif before.is_placed and after.is_placed and {index - 1, index} <= estimates.keys():
            line = add(svg, "line", class_="join", x1=_x(index - 1, count), x2=_x(index, count))
            line.set("y1", _y(axis, estimates[index - 1].value))
            line.set("y2", _y(axis, estimates[index].value))
            if after.changes.unchecked:
                line.set("class", "join unchecked")


def _add_point(link: Element, point: Point, estimate: _Estimate, x: str, axis: Axis) -> None:
    classes = ["point"]
    title = f"{point.label}: {estimate.text}"
    if point.side.stopped_early:
        classes.append("stopped")
        title += ", stopped early"
    if not point.is_placed:
        classes.append("unplaced")
        title += ", place in the order unknown"
    link.set("class", " ".join(classes))
    add(link, "title", title)
    if estimate.interval:
        low, high = estimate.interval
        add(link, "line", class_="range", x1=x, x2=x, y1=_y(axis, low), y2=_y(axis, high))
    add(link, "circle", cx=x, cy=_y(axis, estimate.value), r=4.5)


def _add_labels(svg: Element, points: Sequence[Point]) -> None:
    """Label as many points as fit side by side."""
    count = len(points)
    labels = [_shortened(printable(point.label)) for point in points]
    for screen, plot_width in _PLOT_WIDTHS.items():
        run_width = max(plot_width / count, _MIN_RUN_WIDTH)
        group = add(svg, "g", class_=screen, text_anchor="middle")
        free_from: float = -_LEFT_MARGIN
        for index, label in enumerate(labels):
            centre = (index + 0.5) * run_width
            half_width = (display_width(label) + 1) * _CHARACTER_WIDTH / 2
            if centre - half_width >= free_from and centre + half_width <= count * run_width:
                free_from = centre + half_width
                x = _x(index, count)
                add(group, "line", class_="tick", x1=x, x2=x, y1=_BOTTOM + 6, y2=_BOTTOM + 11)
                add(group, "text", label, x=x, y=_BOTTOM + 25)


def _shortened(label: str) -> str:
    """Keep the end of a long label, where the names of checkpoints differ."""
    if len(label) <= _MAX_LABEL_CHARACTERS:
        return label
    return "…" + label[1 - _MAX_LABEL_CHARACTERS :]


def _x(index: float, count: int) -> str:
    return f"{(index + 0.5) / count:.3%}"


def _y(axis: Axis, value: float) -> str:
    return f"{_BOTTOM - (_BOTTOM - _TOP) * axis.share(value):.1f}"
