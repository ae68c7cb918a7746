"""Sweeps under pytest, and in each report."""

import csv
import json
import shutil

import jsonschema
import pytest
from harness import ROOT, SUPPORT
from summaries import HOSTILE, MARKDOWN
from sweep_toys import LIFT, LOAD, MARKED, Lift, configure, lifted, strong, weak

from pytest_policyeval import GymTask, evaluate, vary

GATES = """
def test_takes_a_load(evaluation):
    evaluation.sweep("load", range(0, 41, 10), episodes=100).require_success(0.9, within=(0, 20))

def test_no_worse(evaluation):
    evaluation.sweep("load", range(0, 41, 10), episodes=100).require_not_worse()
"""
FLAGS = ("--compare=sweep_toys:strong", "--policy-sweep=ground")


@pytest.fixture
def lifting(project):
    shutil.copy(SUPPORT / "sweep_toys.py", project.path)
    project.write("test_a.py", MARKED, GATES)
    return project


def explored(folder):
    with open(folder / "explored.csv", newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_every_report_has_the_sweeps_and_a_failure_can_be_replayed(lifting):
    run = lifting.run(*FLAGS, "--policy-set=load=1")
    lines = (
        "load: holds 90% up to 10 kg (baseline 30 kg)",
        "worse than the baseline at 20 to 40 kg and over the whole curve",
        "ground (load at 1 kg): holds 90% at stone (baseline at stone, sand)",
    )
    assert (run.code, run.says(*lines)) == (1, True)
    for name in ("summary.md", "report.html"):
        assert all(line in (lifting.results / name).read_text() for line in lines)

    schema = json.loads((ROOT / "pytest_policyeval" / "reports" / "report.schema.json").read_text())
    jsonschema.validate(lifting.report(), schema)
    load, ground = lifting.evaluation()["sweeps"]
    assert [point["success"]["count"] for point in load["result"]["points"]] == [100, 90, 80, 70, 60]
    assert load["baseline"]["envelopes"] == [{"rate": 0.9, "proven": False, "low": 0, "high": 30}]
    # Ten regressions in ten have a chance of 0.098%, and each value has 2.5% / 3 / 2 / 5.
    assert (load["comparison"]["worse_at"], ground["fixed"]) == ([20, 30, 40], {"load": 1})
    rows = explored(lifting.results)
    assert (len(lifting.rows()), len(rows)) == (2 * 20, 2 * (5 * 100 + 2 * 20))

    command = next(each for each in run.commands() if "--policy-set=load=20.0" in each)
    failed = next(row for row in rows if (row["condition:load"], row["role"]) == ("20.0", "policy"))
    assert (failed["success"], lifting.run(*command).says(failed["digest"])) == ("false", True)


@pytest.mark.parametrize("way", ["-n2", pytest.param("--policy-ray=local", marks=[pytest.mark.slow, pytest.mark.ray])])
def test_explored_episodes_are_the_same_bytes_however_the_run_is_spread(lifting, way):
    found = []
    for flags in ([], [way]):
        assert lifting.run(*FLAGS, *flags).code == 1
        found.append(((lifting.results / "explored.csv").read_bytes(), lifting.evaluation()["sweeps"]))
    assert found[0] == found[1]


def test_a_setting_adds_a_sweep_and_a_flag_must_name_a_condition(lifting):
    lifting.write("pytest.ini", "[pytest]\npolicyeval_sweep =\n  extra\n  of another file\npolicyeval_set = lode=3")
    run = lifting.run("-k", "lifts", "--require-success=0.1")
    assert (run.code, run.says("extra: holds 10% up to 4")) == (0, True)
    unused = [each["text"] for each in lifting.evaluation()["notices"] if each["kind"] == "unused setting"]
    assert [text.partition(",")[0] for text in unused] == [
        "policyeval_set names 'lode'",
        "policyeval_sweep names 'of another file'",
    ]
    run = lifting.run("--policy-sweep=lode")
    assert (run.code, run.says("--policy-sweep names 'lode', which is no condition")) == (2, True)


def test_a_list_in_pyproject_fixes_conditions_and_a_flag_wins_only_for_its_own(lifting):
    (lifting.path / "pytest.ini").unlink(missing_ok=True)
    lifting.write("pyproject.toml", '[tool.pytest.ini_options]\npolicyeval_set = ["load=3", "ground=stone"]')
    assert lifting.run("-k", "lifts", "--policy-set=ground=sand").code == 0
    assert {(row["condition:load"], row["condition:ground"]) for row in lifting.rows()} == {("3.0", "sand")}


def test_cached_sweeps_keep_each_values_own_episodes(tmp_path):
    options = {"rules": lifted, "conditions": LOAD, "episodes": 20, "record": 0, "cache": tmp_path / "cache"}
    for span, counts in (("0:10:2", [20, 10]), ("0:10:3", [20, 15, 10])):
        evaluate(weak, LIFT, sweep=f"load={span}", out=tmp_path, **options)
        (sweep,) = json.loads((tmp_path / "report.json").read_text())["evaluations"][0]["sweeps"]
        assert [point["success"]["count"] for point in sweep["result"]["points"]] == counts
    assert any((tmp_path / "cache").iterdir())


def test_a_sweep_without_a_rule_reports_its_metrics(tmp_path):
    evaluate(weak, LIFT, compare=strong, conditions=LOAD, episodes=5, sweep="load=0:10:2", out=tmp_path, record=0)
    (sweep,) = json.loads((tmp_path / "report.json").read_text())["evaluations"][0]["sweeps"]
    assert [point["metrics"]["total_reward"]["mean"] for point in sweep["result"]["points"]] == [2, -8]
    assert "load: with no rule, there is no success rate" in (tmp_path / "report.html").read_text()


def test_names_units_and_choices_stay_text(tmp_path):
    name, unit, choice = HOSTILE[1], HOSTILE[0], f"={HOSTILE[0]}"

    def renamed(env, conditions):
        configure(env, {"load": conditions[name], "extra": len(conditions["ground"]) % 7})

    conditions = {name: vary.Real(0, 10, unit=unit), "ground": vary.Choice(["1234567", choice + "x"])}
    options = {"rules": lifted, "episodes": 20, "out": tmp_path, "record": 0, "sweep": [f"{name}=0:1:2", "ground"]}
    evaluate(weak, GymTask(Lift, configure=renamed), conditions=conditions, **options)
    assert "<img" not in (tmp_path / "report.html").read_text()
    markup = MARKDOWN.render((tmp_path / "summary.md").read_text())
    assert ("<img" in markup, "<a " in markup) == (False, False)
    assert explored(tmp_path)[-1]["condition:ground"] == f"'{choice}x"


def test_a_run_that_stops_at_a_failure_records_it_and_leaves_out_the_sweep_that_waited(lifting):
    run = lifting.run("-x", "-k", "lifts", "--require-success=1", "--policy-sweep=load", "--policy-record=1")
    evaluation = lifting.evaluation()
    assert (run.code, len(evaluation["recordings"]), evaluation["sweeps"]) == (1, 1, [])
