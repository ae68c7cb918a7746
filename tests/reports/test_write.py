from summaries import evaluation_of, solving

from pytest_policyeval.reports.folder import STALE, ResultsFolder
from pytest_policyeval.reports.write import REPORTS, write_reports
from pytest_policyeval.results.summary import RunSummary


def test_the_next_run_recognises_every_listed_report_by_its_signature(tmp_path):
    folder = ResultsFolder(tmp_path)
    write_reports(RunSummary([evaluation_of(solving(70))], True), folder, {}, tmp_path)
    folder.retire()
    left = {path.name for path in tmp_path.iterdir() if not path.name.startswith(".")}
    assert left == {report.file_name + STALE for report in REPORTS}
