"""This module renders the trend as one page, which needs neither a network nor scripts."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from pytest_policyeval.base.formatting import counted
from pytest_policyeval.history.table.run_keys import TAG
from pytest_policyeval.history.table.table import Table
from pytest_policyeval.schema.setup import Notice

from .chart import add_metric_chart, add_success_chart
from .elements import add
from .links import report_links
from .page_file import GENERATOR
from .series import Series, Trend
from .style import page_style
from .tables import add_pooled_rows, add_runs

_CONTENT_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def trend_html(trend: Trend, table: Table, path: Path) -> str:
    """Return the text of the page.

    Args:
        trend: The series to draw.
        table: The table that the command prints, whose notices and rows the page shows too.
        path: Where the page will be, since its links are relative.
    """
    sides = [side for series in trend.series for point in series.points for side in point.row.sides]
    links = report_links(sides, path)
    title = f"History of {counted(len(trend.run_numbers), 'run')}"
    html = Element("html", lang="en")
    _add_head(html, title)
    body = add(html, "body")
    header = add(body, "header", class_="column")
    add(header, "h1", title)
    add(header, "p", _introduction(trend), class_="quiet")
    main = add(body, "main", class_="column")
    if table.notices:
        _add_notices(main, table.notices)
    for series in trend.series:
        _add_series(main, series, trend, links)
    pooled = add(main, "section", class_="evaluation", id="table")
    add(pooled, "h2", f"The table, by {', '.join(table.by)}")
    add_pooled_rows(pooled, table, trend, links)
    caveat = "Runs are not paired here, and two intervals can overlap although one policy is clearly better."
    add(body, "footer", f"{caveat} For a verdict, use policyeval compare.", class_="column")
    return f"<!doctype html>\n{tostring(html, encoding='unicode', method='html')}\n"


def _add_head(html: Element, title: str) -> None:
    head = add(html, "head")
    add(head, "meta", charset="utf-8")
    add(head, "meta", name="generator", content=GENERATOR)
    add(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    add(head, "meta", name="color-scheme", content="light dark")
    add(head, "meta", http_equiv="Content-Security-Policy", content=_CONTENT_POLICY)
    add(head, "title", f"{title} · policyeval")
    add(head, "link", rel="icon", href="data:,")
    add(head, "style").text = page_style()


def _introduction(trend: Trend) -> str:
    order = "time"
    if trend.tags:
        order = f"the tag {trend.tags[0].removeprefix(TAG)}"
    return (
        f"Each point is the policy in one run, with its 95% interval, and opens that run's report. Runs are evenly "
        f"spaced, in order of {order}."
    )


def _add_notices(main: Element, notices: Sequence[Notice]) -> None:
    section = add(main, "section", class_="evaluation")
    about = add(section, "p", "These notices are about the runs, and about the rows of ", class_="quiet")
    add(about, "a", "the table", href="#table").tail = "."
    for notice in notices:
        paragraph = add(section, "p", class_="notice")
        add(paragraph, "b", notice.kind).tail = " "
        add(paragraph, "span", notice.text)


def _add_series(main: Element, series: Series, trend: Trend, links: Mapping[str, str]) -> None:
    article = add(main, "article", class_="evaluation")
    add(article, "h2", series.title)
    if series.has_success:
        add_success_chart(article, series, links)
    for name in series.metrics:
        add_metric_chart(article, series, name, links)
    if meanings := list(_legend(series, trend)):
        legend = add(article, "ul", class_="legend quiet")
        for meaning in meanings:
            add(legend, "li", meaning)
    add_runs(article, series, trend, links)


def _legend(series: Series, trend: Trend) -> Iterator[str]:
    """Yield the meaning of each mark that the series has."""
    points = series.points
    if any(point.changes.found for point in points):
        yield "≠ The task, its rules or its simulator changed, so the runs on either side may not be comparable."
    if any(point.changes.unchecked for point in points):
        yield "A dotted line joins runs between which a change cannot be ruled out."
    if any(point.side.stopped_early for point in points):
        yield "A hollow point stopped early, so it is rough and has no interval."
    if not all(point.is_placed for point in points):
        if trend.tags:
            yield "A grey point lacks the tag, so it stands last and is joined to none."
        else:
            yield "A grey point has no time, so it stands first, in order of its folder's name, and is joined to none."
