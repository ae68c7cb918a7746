"""This module gives the address of a run's own report.html, as seen from the page."""

import os
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import quote

from pytest_policyeval.history.read_report import Side
from pytest_policyeval.reports.write import PAGE


def report_links(sides: Iterable[Side], page: Path) -> dict[str, str]:
    """Return the addresses by run id, without the runs that have no report.html in any copy of their folder."""
    links = {}
    for side in sides:
        if side.run_id not in links and (side.folder / PAGE).is_file():
            links[side.run_id] = _address(side.folder / PAGE, page.parent)
    return links


def _address(report: Path, start: Path) -> str:
    try:
        relative = os.path.relpath(report, start)
        # A browser follows ".." by name, so a path that has it after a symbolic link may lead elsewhere.
        if Path(os.path.abspath(start / relative)).resolve() != report.resolve():
            relative = os.path.relpath(report.resolve(), start.resolve())
    except ValueError:
        # Windows has no relative path to another drive.
        return report.resolve().as_uri()
    return quote(os.fsencode(Path(relative).as_posix()))
