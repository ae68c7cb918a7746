"""A table over many folders, for a terminal."""

import math
import unicodedata
from collections.abc import Callable

from pytest_policyeval.base.formatting import number, percent, printable
from pytest_policyeval.results.result import Rate

from .table import Table, TableRow

_ABSENT = "-"
# Keeps a limit that is a whole tenth but for its last bit from being rounded outward.
_SLACK = 1e-9


def table_text(table: Table) -> str:
    columns = [[name, *(_key(row, name) for row in table.rows)] for name in table.by]
    columns.append(["episodes", *(f"{row.episodes:,}" for row in table.rows)])

    def add(title: str, cell: Callable[[TableRow], str | None]) -> None:
        columns.append([title, *(cell(row) or _ABSENT for row in table.rows)])

    add("succeeded", _succeeded)
    add("success % [95%]", lambda row: success_text(row.success) if row.success else None)
    for k in table.ks:
        columns.append(
            [f"pass@{k} %", *(_percent(row.pass_at[k]) if k in row.pass_at else _ABSENT for row in table.rows)]
        )
    for name in table.metrics:
        columns.append([f"{name} [95%]", *(_metric(row, name) for row in table.rows)])
    if any(row.dollars is not None for row in table.rows):
        add("$/episode", lambda row: None if row.dollars is None else number(row.dollars))

    padded = [
        _padded([printable(cell) for cell in cells], index < len(table.by)) for index, cells in enumerate(columns)
    ]
    lines = ["  ".join(cells).rstrip() for cells in zip(*padded, strict=True)]
    notices = [printable(f"{notice.kind}: {notice.text}") for notice in table.notices]
    return "\n".join([*notices, "", *lines] if notices else lines) + "\n"


def success_text(rate: Rate) -> str:
    """In percent, with the interval rounded outward."""
    if math.isnan(rate.low):
        return _percent(rate.rate)
    low, high = math.floor(rate.low * 1000 + _SLACK) / 10, math.ceil(rate.high * 1000 - _SLACK) / 10
    return f"{_percent(rate.rate)} [{low:.1f}, {high:.1f}]"


def _percent(rate: float) -> str:
    shown = percent(rate).removesuffix("%")
    return shown if "." in shown else shown + ".0"


def _key(row: TableRow, name: str) -> str:
    return _ABSENT if row.key[name] is None else str(row.key[name])


def _succeeded(row: TableRow) -> str | None:
    if row.success is None:
        return None
    return f"{row.success.count:,}" + (f" of {row.success.n:,}" if row.success.n < row.episodes else "")


def _metric(row: TableRow, name: str) -> str:
    if (mean := row.metrics.get(name)) is None:
        return _ABSENT
    interval = "" if mean.low is None or mean.high is None else f" [{number(mean.low)}, {number(mean.high)}]"
    return number(mean.mean) + interval + (f" n={mean.n:,}" if mean.n < row.episodes else "")


def _padded(cells: list[str], left: bool) -> list[str]:
    widest = max(map(width, cells))
    gaps = [" " * (widest - width(cell)) for cell in cells]
    return [cell + gap if left else gap + cell for cell, gap in zip(cells, gaps, strict=True)]


def width(text: str) -> int:
    """In a terminal's cells."""
    return sum(0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)
