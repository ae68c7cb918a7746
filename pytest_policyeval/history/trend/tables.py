"""This module adds the page's tables: the runs of each series, and the rows that the command prints."""

from collections.abc import Iterator, Mapping, Sequence
from xml.etree.ElementTree import Element

from pytest_policyeval.history.table.as_text import metric_cell, success_cells, table_cells
from pytest_policyeval.history.table.grouping import key_text
from pytest_policyeval.history.table.notices import NOT_PASSED_ON
from pytest_policyeval.history.table.run_keys import COMMIT, TAG
from pytest_policyeval.history.table.table import Table
from pytest_policyeval.reports.write import PAGE

from .elements import add, add_link
from .series import Point, Series, Trend


def add_runs(parent: Element, series: Series, trend: Trend, links: Mapping[str, str]) -> None:
    """Add a row for each point of a series. A change has a row of its own, between the two runs."""
    header = ["run", trend.label_key]
    if series.has_success:
        header += ["success % [95%]", "succeeded"]
    header += [f"{name} [95%]" for name in series.metrics]
    header += ["episodes", *_other_keys(trend), "time (UTC)", "tags", "folder"]
    body = _add_table(parent, header)
    for point in series.points:
        if point.changes.found:
            _add_remark(body, "changed", "≠ Changed: " + "; ".join(point.changes.found), len(header))
        if point.changes.unchecked:
            _add_remark(body, "quiet", "Not checked for changes: " + "; ".join(point.changes.unchecked), len(header))
        run_id = point.side.run_id
        row = add(body, "tr", class_="run")
        first = add(row, "th", scope="row")
        add_link(first, links.get(run_id), f"run {trend.run_numbers[run_id]}")
        for note in _notes(point, trend, has_page=run_id in links):
            add(first, "span", note, class_="badge problem")
        for cell in _cells(point, series, trend):
            add(row, "td", cell)


def add_pooled_rows(parent: Element, table: Table, trend: Trend, links: Mapping[str, str]) -> None:
    """Add the table that the command prints, with a link to each run of each row."""
    header, *lines = table_cells(table)
    body = _add_table(parent, [*header, "runs"])
    for pooled, cells in zip(table.rows, lines, strict=True):
        row = add(body, "tr")
        for cell in cells:
            add(row, "td", cell)
        runs = add(row, "td", class_="runs")
        run_ids = {trend.originals[side.run_id] for side in pooled.sides}
        for run_id in sorted(run_ids, key=trend.run_numbers.__getitem__):
            add_link(runs, links.get(run_id), str(trend.run_numbers[run_id])).tail = " "


def _add_table(parent: Element, header: Sequence[str]) -> Element:
    """Add a table that scrolls sideways on a narrow screen, and return its body."""
    table = add(add(parent, "div", class_="card scrolls"), "table")
    titles = add(add(table, "thead"), "tr")
    for title in header:
        add(titles, "th", title, scope="col")
    return add(table, "tbody")


def _add_remark(body: Element, kind: str, text: str, columns: int) -> None:
    add(add(add(body, "tr", class_=f"remark {kind}"), "td", colspan=columns), "p", f"{text}.")


def _other_keys(trend: Trend) -> list[str]:
    return [name for name in ("checkpoint", COMMIT) if name != trend.label_key]


def _cells(point: Point, series: Series, trend: Trend) -> list[str]:
    row, run = point.row, point.side.run
    cells = [point.label]
    if series.has_success:
        cells += reversed(success_cells(row))
    cells += [metric_cell(row, name) for name in series.metrics]
    time = None
    if run.time:
        time = f"{run.time:%Y-%m-%d %H:%M:%S}"
    tags = ", ".join(f"{key}={value}" for key, value in run.tags.items())
    keys = [row.key[name] for name in _other_keys(trend)]
    others = (f"{row.episodes:,}", *keys, time, tags or None, row.key["run"])
    return cells + [key_text(value) for value in others]


def _notes(point: Point, trend: Trend, has_page: bool) -> Iterator[str]:
    """Yield what a reader must know before believing a point."""
    side = point.side
    if side.stopped_early:
        yield "stopped early"
    if side.run.time is None:
        yield "no time"
    if trend.tags and not point.is_placed:
        yield f"no {trend.tags[0].removeprefix(TAG)}"
    if side.distinct_episodes < side.episodes:
        yield "repeated episodes"
    yield from (kind for kind in dict.fromkeys(side.notice_kinds) if kind not in NOT_PASSED_ON)
    if not has_page:
        yield f"no {PAGE}"
