"""Every file of a run."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from pytest_policyeval.reports.html.page import report_html
from pytest_policyeval.results.summary import RunSummary

from .episodes_csv import episodes_csv
from .folder import EPISODES, JUNIT, PAGE, REPORT, SUMMARY, ResultsFolder
from .junit import junit_xml
from .markdown import summary_markdown
from .report_json import report_json


def write_reports(run: RunSummary, folder: ResultsFolder, recordings: Mapping[str, Path], started_in: Path) -> None:
    texts = {
        REPORT: report_json(run),
        EPISODES: episodes_csv(run),
        JUNIT: junit_xml(run, folder.path, started_in),
        PAGE: report_html(run),
        SUMMARY: summary_markdown(run),
    }
    # A file name that is not valid Unicode must not cost the report.
    folder.publish({name: text.encode(errors="backslashreplace") for name, text in texts.items()}, recordings)


def append_step_summary(folder: ResultsFolder) -> None:
    """Show summary.md on the GitHub Actions job's page. The results stand if that cannot be done."""
    if target := os.environ.get("GITHUB_STEP_SUMMARY"):
        with suppress(OSError), open(target, "ab") as file:
            file.write(b"\n" + (folder.path / SUMMARY).read_bytes())
