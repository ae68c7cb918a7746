"""Cost against success rate, as one SVG file."""

import math
import textwrap
from collections.abc import Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.base.formatting import number, printable
from pytest_policyeval.results.result import Rate

from .as_text import success_text, width
from .table import Table

# Pixels.
_WIDTH, _LEFT, _RIGHT, _PLOT_HEIGHT, _LINE = 760, 70, 720, 280, 18
# How many narrow characters surely fit on a line.
_LINE_LENGTH = 88
_INK, _GRID = "#222222", "#dddddd"
_COLOURS = ("#0072b2", "#d55e00", "#007a5a", "#a8508a", "#8a6500", "#555555")


class _Point(NamedTuple):
    number: int
    name: str
    cost: float
    success: Rate


def table_svg(table: Table) -> str:
    """Dollars and seconds cannot share an axis, so each gets a plot."""
    priced, timed, left_out = [], [], []
    for index, row in enumerate(table.rows, 1):
        if row.success and row.dollars is not None:
            priced.append(_Point(index, row.name, row.dollars, row.success))
        elif row.success and row.wall_s is not None:
            timed.append(_Point(index, row.name, row.wall_s, row.success))
        else:
            left_out.append(f"Not drawn: {row.name} has no {'known cost' if row.success else 'success rule'}.")
    if not (priced or timed):
        raise PolicyEvalError(
            "--svg has nothing to draw: no row has both a success rate and a cost in its report.json. Leave it out."
        )
    svg = Element("svg", {"xmlns": "http://www.w3.org/2000/svg", "font-family": "sans-serif", "font-size": "13"})
    SubElement(svg, "title").text = "Cost against success rate"
    _add(svg, "rect", width="100%", height="100%", fill="white")
    y = 0.0
    for points, title, unit in ((priced, "Dollars", "${}"), (timed, "Seconds of wall time", "{} s")):
        if points:
            y = _plot(svg, points, y + 44, f"{title} for each episode")
            for point in points:
                _marker(svg, point, _LEFT - 14, y - 4)
                cost = unit.format(number(point.cost))
                y = _paragraph(svg, f"{point.number}. {point.name}: {success_text(point.success)} %, {cost}", y)
    for text in (*left_out, *(f"{notice.kind}: {notice.text}" for notice in table.notices)):
        y = _paragraph(svg, text, y + 6)
    svg.attrib |= {"width": str(_WIDTH), "height": f"{y:.0f}", "viewBox": f"0 0 {_WIDTH} {y:.0f}"}
    return tostring(svg, encoding="unicode") + "\n"


def _plot(svg: Element, points: Sequence[_Point], top: float, title: str) -> float:
    """Returns the height at which the next line of text can stand."""
    bottom, ticks = top + _PLOT_HEIGHT, _ticks(max(point.cost for point in points))

    def across(cost: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * cost / ticks[-1]

    def down(rate: float) -> float:
        return bottom - _PLOT_HEIGHT * rate

    _text(svg, "Success rate, with its 95% interval", _LEFT, top - 18, font_weight="bold")
    for share in (0, 0.25, 0.5, 0.75, 1):
        _add(svg, "line", x1=_LEFT, x2=_RIGHT, y1=down(share), y2=down(share), stroke=_GRID)
        _text(svg, f"{share:.0%}", _LEFT - 10, down(share) + 4, text_anchor="end")
    for tick in ticks:
        _add(svg, "line", x1=across(tick), x2=across(tick), y1=top, y2=bottom, stroke=_GRID)
        _text(svg, number(tick), across(tick), bottom + 20, text_anchor="middle")
    _text(svg, title, (_LEFT + _RIGHT) / 2, bottom + 42, text_anchor="middle")
    taken: list[tuple[float, float]] = []
    for point in points:
        x, y = across(point.cost), down(point.success.rate)
        low, high = down(point.success.low), down(point.success.high)
        if not math.isnan(low):
            _add(svg, "line", x1=x, x2=x, y1=low, y2=high, stroke=_colour(point), stroke_width=1.5)
        SubElement(_marker(svg, point, x, y), "title").text = printable(point.name)
        # The numbers of points that coincide stand side by side.
        while any(abs(x - other_x) < 16 and abs(y - other_y) < 12 for other_x, other_y in taken):
            x += 4
        taken.append((x, y))
        _text(svg, str(point.number), x + 8, y + 4, fill=_colour(point), font_weight="bold")
    return bottom + 72


def _ticks(largest: float) -> list[float]:
    """Round numbers from 0 to just past `largest`."""
    rough = max(largest, 1e-12) / 5 if largest else 0.2
    power = 10.0 ** math.floor(math.log10(rough))
    step = next((factor * power for factor in (1, 2, 5) if factor * power >= rough), 10 * power)
    return [index * step for index in range(math.floor(largest / step) + 2)]


def _colour(point: _Point) -> str:
    return _COLOURS[(point.number - 1) % len(_COLOURS)]


def _marker(svg: Element, point: _Point, x: float, y: float) -> Element:
    return _add(svg, "circle", cx=x, cy=y, r=5, fill=_colour(point))


def _paragraph(svg: Element, text: str, y: float) -> float:
    text = printable(text)
    for line in textwrap.wrap(text, min(_LINE_LENGTH, _LINE_LENGTH * len(text) // width(text))):
        _text(svg, line, _LEFT, y)
        y += _LINE
    return y


def _text(svg: Element, text: str, x: float, y: float, fill: str = _INK, **attributes: str) -> None:
    _add(svg, "text", x=x, y=y, fill=fill, **attributes).text = text


def _add(svg: Element, tag: str, **attributes: str | float) -> Element:
    shown = {name.replace("_", "-"): v if isinstance(v, str) else f"{v:.1f}" for name, v in attributes.items()}
    return SubElement(svg, tag, shown)
