"""Every file of a run."""

from ..evaluation.summary import RunSummary
from .csv_report import episodes_csv
from .folder import EPISODES, JUNIT, REPORT, ResultsFolder
from .json_report import report_json
from .junit import junit_xml


def write_reports(run: RunSummary, folder: ResultsFolder) -> None:
    texts = {REPORT: report_json(run), EPISODES: episodes_csv(run), JUNIT: junit_xml(run)}
    # A file name that is not valid Unicode must not cost the report.
    folder.publish({name: text.encode(errors="backslashreplace") for name, text in texts.items()})
