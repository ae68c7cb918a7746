"""This module draws the table's cost against its success rate, as one SVG file."""

import math
import textwrap
from collections.abc import Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.base.formatting import number, printable
from pytest_policyeval.reports.columns import display_width
from pytest_policyeval.results.result import Rate

from .as_text import success_text
from .table import Table

# Lengths are in pixels, and y grows downward.
_WIDTH = 760
_LEFT = 70
_RIGHT = 720
_PLOT_HEIGHT = 280
_LINE_HEIGHT = 18
# This many narrow characters surely fit on a line.
_LINE_LENGTH = 88
_INK = "#222222"
_GRID = "#dddddd"
_COLOURS = ("#0072b2", "#d55e00", "#007a5a", "#a8508a", "#8a6500", "#555555")


class _Point(NamedTuple):
    number: int
    name: str
    cost: float
    success: Rate


def table_svg(table: Table) -> str:
    """Return the chart's text. Dollars and seconds cannot share an axis, so each gets a plot.

    Raises:
        PolicyEvalError: No row has both a success rate and a cost.
    """
    priced = []
    timed = []
    notes = []
    for index, row in enumerate(table.rows, 1):
        if row.success is None:
            notes.append(f"Not drawn: {row.name} has no success rule.")
        elif row.dollars is not None:
            priced.append(_Point(index, row.name, row.dollars, row.success))
        elif row.wall_s is not None:
            timed.append(_Point(index, row.name, row.wall_s, row.success))
        else:
            notes.append(f"Not drawn: {row.name} has no known cost.")
    notes += [f"{notice.kind}: {notice.text}" for notice in table.notices]
    if not (priced or timed):
        raise PolicyEvalError(
            "--svg has nothing to draw: no row has both a success rate and a cost in its report.json. Leave it out."
        )
    svg = Element("svg", {"xmlns": "http://www.w3.org/2000/svg", "font-family": "sans-serif", "font-size": "13"})
    SubElement(svg, "title").text = "Cost against success rate"
    _add(svg, "rect", width="100%", height="100%", fill="white")
    y = 0.0
    if priced:
        y = _plot(svg, priced, y + 44, "Dollars for each episode")
        y = _legend(svg, priced, y, cost_format="${}")
    if timed:
        y = _plot(svg, timed, y + 44, "Seconds of wall time for each episode")
        y = _legend(svg, timed, y, cost_format="{} s")
    for note in notes:
        y = _paragraph(svg, note, y + 6)
    svg.attrib |= {"width": str(_WIDTH), "height": f"{y:.0f}", "viewBox": f"0 0 {_WIDTH} {y:.0f}"}
    return tostring(svg, encoding="unicode") + "\n"


def _plot(svg: Element, points: Sequence[_Point], top: float, title: str) -> float:
    """Draw the axes and the points, and return the y of the next line of text."""
    bottom = top + _PLOT_HEIGHT
    ticks = _ticks(max(point.cost for point in points))

    def x_of(cost: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * cost / ticks[-1]

    def y_of(rate: float) -> float:
        return bottom - _PLOT_HEIGHT * rate

    _text(svg, "Success rate, with its 95% interval", _LEFT, top - 18, font_weight="bold")
    for share in (0, 0.25, 0.5, 0.75, 1):
        _add(svg, "line", x1=_LEFT, x2=_RIGHT, y1=y_of(share), y2=y_of(share), stroke=_GRID)
        _text(svg, f"{share:.0%}", _LEFT - 10, y_of(share) + 4, text_anchor="end")
    for tick in ticks:
        _add(svg, "line", x1=x_of(tick), x2=x_of(tick), y1=top, y2=bottom, stroke=_GRID)
        _text(svg, number(tick), x_of(tick), bottom + 20, text_anchor="middle")
    _text(svg, title, (_LEFT + _RIGHT) / 2, bottom + 42, text_anchor="middle")
    labels: list[tuple[float, float]] = []
    for point in points:
        x, y = x_of(point.cost), y_of(point.success.rate)
        low, high = y_of(point.success.low), y_of(point.success.high)
        if not math.isnan(low):
            _add(svg, "line", x1=x, x2=x, y1=low, y2=high, stroke=_colour(point), stroke_width=1.5)
        SubElement(_marker(svg, point, x, y), "title").text = printable(point.name)
        # The numbers of points that coincide stand side by side.
        while any(abs(x - other_x) < 16 and abs(y - other_y) < 12 for other_x, other_y in labels):
            x += 4
        labels.append((x, y))
        _text(svg, str(point.number), x + 8, y + 4, fill=_colour(point), font_weight="bold")
    return bottom + 72


def _legend(svg: Element, points: Sequence[_Point], y: float, cost_format: str) -> float:
    """List the points with their numbers, and return the y of the next line of text."""
    for point in points:
        _marker(svg, point, _LEFT - 14, y - 4)
        cost = cost_format.format(number(point.cost))
        text = f"{point.number}. {point.name}: {success_text(point.success)} %, {cost}"
        y = _paragraph(svg, text, y)
    return y


def _ticks(largest: float) -> list[float]:
    """Return round numbers from 0 to just past `largest`."""
    rough_step = 0.2
    if largest:
        rough_step = max(largest, 1e-12) / 5
    power = 10.0 ** math.floor(math.log10(rough_step))
    steps = [factor * power for factor in (1, 2, 5) if factor * power >= rough_step]
    step = min(steps, default=10 * power)
    return [index * step for index in range(math.floor(largest / step) + 2)]


def _colour(point: _Point) -> str:
    return _COLOURS[(point.number - 1) % len(_COLOURS)]


def _marker(svg: Element, point: _Point, x: float, y: float) -> Element:
    return _add(svg, "circle", cx=x, cy=y, r=5, fill=_colour(point))


def _paragraph(svg: Element, text: str, y: float) -> float:
    """Write wrapped text, and return the y of the next line."""
    text = printable(text)
    # Fewer characters fit on a line if some of them are wide.
    line_length = min(_LINE_LENGTH, _LINE_LENGTH * len(text) // display_width(text))
    for line in textwrap.wrap(text, line_length):
        _text(svg, line, _LEFT, y)
        y += _LINE_HEIGHT
    return y


def _text(svg: Element, text: str, x: float, y: float, fill: str = _INK, **attributes: str) -> None:
    _add(svg, "text", x=x, y=y, fill=fill, **attributes).text = text


def _add(svg: Element, tag: str, **attributes: str | float) -> Element:
    """Add an element. An underscore in an attribute's name stands for a hyphen."""
    element = SubElement(svg, tag)
    for name, value in attributes.items():
        if not isinstance(value, str):
            value = f"{value:.1f}"
        element.set(name.replace("_", "-"), value)
    return element
