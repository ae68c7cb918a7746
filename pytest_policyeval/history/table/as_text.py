"""This module shows the table as text, for a terminal."""

import math

from pytest_policyeval.base.formatting import number, percent, printable
from pytest_policyeval.reports.columns import aligned_lines
from pytest_policyeval.results.result import Rate

from .grouping import key_text
from .table import Table, TableRow

_ABSENT = "-"
# This keeps a limit that is a whole tenth but for its last bit from being rounded outward.
_ROUNDING_SLACK = 1e-9


def table_text(table: Table) -> str:
    """Return the table's notices, followed by its aligned columns."""
    lines = [printable(f"{notice.kind}: {notice.text}") for notice in table.notices]
    if lines:
        lines.append("")
    lines += aligned_lines(table_cells(table), gap=2, right_from=len(table.by))
    return "\n".join(lines) + "\n"


def table_cells(table: Table) -> list[list[str]]:
    """Return the cells of the header, and then those of each row."""
    has_prices = any(row.dollars is not None for row in table.rows)
    header = [*table.by, "episodes", "succeeded", "success % [95%]"]
    header += [f"pass@{k} %" for k in table.ks]
    header += [f"{name} [95%]" for name in table.metrics]
    if has_prices:
        header.append("$/episode")
    return [header, *(_cells(table, row, has_prices) for row in table.rows)]


def success_text(rate: Rate) -> str:
    """Return a rate in percent, with its confidence interval rounded outward."""
    if math.isnan(rate.low):
        return _percent(rate.rate)
    low = math.floor(rate.low * 1000 + _ROUNDING_SLACK) / 10
    high = math.ceil(rate.high * 1000 - _ROUNDING_SLACK) / 10
    return f"{_percent(rate.rate)} [{low:.1f}, {high:.1f}]"


def _cells(table: Table, row: TableRow, has_prices: bool) -> list[str]:
    cells = [key_text(row.key[name]) for name in table.by]
    cells.append(f"{row.episodes:,}")
    cells += success_cells(row)
    cells += [_percent(row.pass_at.get(k)) for k in table.ks]
    cells += [metric_cell(row, name) for name in table.metrics]
    if row.dollars is not None:
        cells.append(number(row.dollars))
    elif has_prices:
        cells.append(_ABSENT)
    return cells


def success_cells(row: TableRow) -> list[str]:
    """Return a row's count of successes, and its rate."""
    if row.success is None:
        return [_ABSENT, _ABSENT]
    succeeded = f"{row.success.count:,}"
    if row.success.n < row.episodes:
        succeeded += f" of {row.success.n:,}"
    return [succeeded, success_text(row.success)]


def metric_cell(row: TableRow, name: str) -> str:
    """Return a row's mean of a metric, with its confidence interval if it has one."""
    mean = row.metrics.get(name)
    if mean is None:
        return _ABSENT
    text = number(mean.mean)
    if mean.low is not None and mean.high is not None:
        text += f" [{number(mean.low)}, {number(mean.high)}]"
    if mean.n < row.episodes:
        text += f" n={mean.n:,}"
    return text


def _percent(rate: float | None) -> str:
    """Return a rate in percent, with at least one decimal and no percent sign."""
    if rate is None:
        return _ABSENT
    text = percent(rate).removesuffix("%")
    if "." not in text:
        text += ".0"
    return text
