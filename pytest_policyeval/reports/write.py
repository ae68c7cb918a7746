"""This module lists the reports of a results folder, and writes them.

It imports no renderer until one is needed, because `policyeval run` and the start of a pytest
session read the list and must not wait for numpy.
"""

from __future__ import annotations

import os
import pkgutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from pytest_policyeval.results.summary import RunSummary

REPORT = "report.json"
EPISODES = "episodes.csv"
EXPLORED = "explored.csv"
JUNIT = "junit.xml"
PAGE = "report.html"
SUMMARY = "summary.md"


@dataclass(frozen=True)
class Report:
    """A report is one file that a run writes to its results folder.

    Attributes:
        file_name: The file's name in the folder.
        renderer: The function that turns a `RunSummary` into the file's text, as `module:function`
            below this package. If the text is empty, the run has no such file.
        signature: A regular expression that the file's first 512 bytes match. Only a file that
            matches is ever replaced. A list of our files would not survive being copied between
            CI jobs.
        needs_paths: Whether the renderer also takes the results folder and the directory in which
            the run was started.
    """

    file_name: str
    renderer: str
    signature: bytes
    needs_paths: bool = False

    def render(self, run: RunSummary, results: Path, started_in: Path) -> bytes:
        """Return the file's content."""
        renderer: Callable[..., str] = pkgutil.resolve_name(f"{__package__}.{self.renderer}")

        if self.needs_paths:
            text = renderer(run, results, started_in)
        else:
            text = renderer(run)
        # A checkpoint's file name that is not valid Unicode must not cost the report.
        return text.encode(errors="backslashreplace")


REPORTS = (
    Report(REPORT, "report_json:report_json", rb'"schema_version":\s*\d+,\s*"run_id"'),
    Report(EPISODES, "episodes_csv:episodes_csv", rb"evaluation\W{1,3}role\W{1,3}checkpoint"),
    Report(EXPLORED, "explored_csv:explored_csv", rb"source\W{1,3}exploration\W{1,3}evaluation"),
    Report(JUNIT, "junit:junit_xml", rb'<testsuites[^>]* name="policyeval"', needs_paths=True),
    Report(PAGE, "html.page:report_html", rb'<meta name="generator" content="policyeval">'),
    Report(SUMMARY, "markdown:summary_markdown", rb"<!-- policyeval -->"),
)


class Destination(Protocol):
    """A destination receives a run's files. `ResultsFolder` is one."""

    path: Path

    def publish(self, reports: Mapping[str, bytes], recordings: Mapping[str, Path]) -> None:
        """Store the reports and the recordings under their names."""


def write_reports(run: RunSummary, folder: Destination, recordings: Mapping[str, Path], started_in: Path) -> None:
    """Render every report, and publish the reports together with the recordings.

    Args:
        run: The finished run.
        folder: The results folder.
        recordings: Temporary files to move into the folder, by their path within it.
        started_in: The directory in which the run was started.
    """
    contents = {report.file_name: report.render(run, folder.path, started_in) for report in REPORTS}
    folder.publish({name: content for name, content in contents.items() if content}, recordings)


def append_step_summary(folder: Destination) -> None:
    """Show summary.md on the GitHub Actions job's page. The results stand if that fails."""
    target = os.environ.get("GITHUB_STEP_SUMMARY")
    if not target:
        return
    with suppress(OSError), open(target, "ab") as file:
        file.write(b"\n" + (folder.path / SUMMARY).read_bytes())
