from sweep_toys import LIFT, LOAD, weak

from pytest_policyeval import evaluate
from pytest_policyeval.reports.folder import STALE, ResultsFolder
from pytest_policyeval.reports.write import REPORTS


def test_the_next_run_recognises_every_listed_report_by_its_signature(tmp_path):
    evaluate(weak, LIFT, conditions=LOAD, sweep="load=0:1:2", episodes=2, out=tmp_path, record=0)
    ResultsFolder(tmp_path).retire()
    left = {path.name for path in tmp_path.iterdir() if not path.name.startswith(".")}
    assert left == {report.file_name + STALE for report in REPORTS}
