"""What the second release stored goes on working: cases, sweeps, searches, choices and tags.

In its samples, a checkpoint is a number, and succeeds where the load is below it. The run has 4, 8 and 2.
"""

import csv
import json
import shutil
from importlib import import_module
from importlib.resources import files
from pathlib import Path

import jsonschema
import pytest
from harness import ROOT
from public_surface import keys

from pytest_policyeval import GateFailed, evaluate
from pytest_policyeval.cache.entries import read_entry
from pytest_policyeval.cli.main import main

SECOND = ROOT / "tests" / "released" / "2"


@pytest.fixture
def run(monkeypatch):
    """Copies the samples into the working folder, and gives a function that evaluates on their task."""
    shutil.copytree(SECOND, ".", dirs_exist_ok=True)
    monkeypatch.syspath_prepend(SECOND)
    crate = vars(import_module("crate"))
    options = {"load": crate["Carries"], "rules": crate["moves"], "conditions": crate["CONDITIONS"]}
    return lambda policy, **more: evaluate(policy, crate["Crate"](), episodes=16, batch=16, record=0, **options, **more)


def report(folder):
    return json.loads(Path(folder, "report.json").read_text())


def rows(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def carried(most):
    """Return in how many of the stored episodes the load is below this."""
    episodes = rows(SECOND / "selected" / "episodes.csv")
    return sum(float(row["condition:load"]) < most for row in episodes if row["role"] == "policy")


@pytest.mark.parametrize("folder", ["selected", "bisected"])
def test_the_reports_fit_the_schema(folder):
    schema = json.loads(files("pytest_policyeval.reports").joinpath("report.schema.json").read_text())
    jsonschema.validate(report(SECOND / folder), schema)


def test_the_table_reads_the_results_and_their_tags(capsys):
    assert main(["report", str(SECOND / "selected"), "--json", "--by=tag:robot,checkpoint"]) == 0
    table = json.loads(capsys.readouterr().out)["rows"]
    assert [(*row["key"].values(), row["success"]["rate"]) for row in table] == [
        ("crate", "run/model_200.txt", carried(8) / 16)
    ]


def test_two_stored_runs_are_compared():
    assert main(["compare", str(SECOND / "bisected"), str(SECOND / "selected"), "--fail-if-worse", "--out=out"]) == 1
    (evaluation,) = report("out")["evaluations"]
    assert len(evaluation["comparison"]["regressed"]) == carried(8) - carried(2)


def test_a_stored_run_is_still_the_baseline_of_the_same_code(run):
    # Another MuJoCo is a difference of its own, and may compile the model otherwise.
    run("run/model_100.txt", out="today")
    stored, today = report("selected"), report("today")
    stored["versions"] = today["versions"]
    stored["evaluations"][0]["tested"]["model_sha256"] = today["evaluations"][0]["tested"]["model_sha256"]
    Path("selected/report.json").write_text(json.dumps(stored))
    swept = []

    def sweep(evaluation):
        swept.append(evaluation.sweep("load", [0, 5, 10]))

    evaluation = run("run/model_100.txt", compare="selected/report.json", gates=[sweep])
    assert (evaluation.success.count, evaluation.baseline.success.count) == (carried(4), carried(8))
    assert [swept[0].baseline.success[load].count for load in (0, 5, 10)] == [16, 16, 0]


def test_the_pinned_cases_fail_the_same_policy_and_pass_a_mended_one(run):
    with pytest.raises(GateFailed, match=r"load-8\.1"):
        run("run/model_200.txt", cases="falls.json")
    Path("mended.txt").write_text("10")
    with pytest.warns(UserWarning, match="episode-0"):
        run("mended.txt", cases="falls.json")


def test_a_stored_case_can_be_pinned_as_it_was():
    assert main(["pin", str(SECOND / "selected"), "--case=load-8.1", "--to=again.json"]) == 0
    (again,) = json.loads(Path("again.json").read_text())["cases"]
    assert json.loads((SECOND / "falls.json").read_text())["cases"][0].items() <= again.items()


def test_the_cache_entry_opens():
    (path,) = (SECOND / "cache").glob("*.entry")
    assert sum(row.success for row in read_entry(SECOND / "cache", path.stem).rows) == carried(8)


def test_the_same_runs_today_have_every_key_and_column(run):
    exploring = {"sweep": "load=0:10:3", "search": 64, "cases": "falls.json", "tag": {"robot": "crate"}}
    with pytest.raises(GateFailed):
        run(None, select="run/model_*.txt", compare="run/model_100.txt", out="selected", **exploring)
    with pytest.raises(GateFailed):
        run(None, bisect="run/model_*.txt", out="bisected")
    for folder in ("selected", "bisected"):
        assert keys(report(SECOND / folder) | {"versions": {}}) - keys(report(folder)) == set()
    for name in ("episodes.csv", "explored.csv"):
        assert rows(SECOND / "selected" / name)[0].keys() <= rows(Path("selected", name))[0].keys()
