"""A stored run as the baseline: `--compare=DIR/report.json` and `policyeval compare`."""

import csv
import json
import shutil
import sys
from types import SimpleNamespace

import jsonschema
import pytest
from harness import ROOT, SUPPORT
from search_toys import CONDITIONS, Ledge, mended, stays_on
from sweep_toys import ALL_THREE, LIFT, lifted, strong, weak
from training_runs import MARKED, Constant, Reach, reaches

from pytest_policyeval import GateFailed, GymTask, PolicyEvalError, evaluate, vary
from pytest_policyeval.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SUITE = MARKED.replace("task=Reach()", 'task={"near": Reach(), "far": Reach()}, seeds="independent"')
GATES = """
def test_spare(evaluation):
    evaluation.require_not_worse(metric="spare", tolerance=0.9)
"""


def numbers(folder):
    """All that a report says of its results, without timings, the checkpoints' records and the baseline's name."""
    report = json.loads((folder / "report.json").read_text())
    for each in (*report["evaluations"], *report["suites"]):
        for side in ("result", "baseline"):
            for key in ("checkpoint", "cost", "spot_checks"):
                each[side].pop(key, None)
    keys = ("name", "result", "baseline", "comparison", "gates", "sweeps")
    kept = [{key: each.get(key) for key in keys} for each in (*report["evaluations"], *report["suites"])]
    return json.dumps(kept).replace("main/report.json", "old.pt")


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if not path.name.startswith(".")}


@pytest.fixture
def stored(project):
    shutil.copy(SUPPORT / "training_runs.py", project.path)
    project.write("test_a.py", SUITE, GATES)
    project.write("new.pt", "0.7")
    project.write("old.pt", "0.9")
    assert project.run("--policy=old.pt", "--policy-out=main", "-k", "reaches").code == 0
    return project


def test_it_gives_the_verdict_and_the_numbers_of_the_live_one_with_its_checkpoint_deleted(stored):
    flags = ("--policy=new.pt", "--fail-if-worse")
    assert stored.run(*flags, "--compare=old.pt", "--policy-out=live").code == 1
    (stored.path / "old.pt").unlink()
    run = stored.run(*flags, "--compare=main/report.json", "-n2", "--policy-record=1")
    assert (run.code, run.says("NOTICE")) == (1, False)
    assert run.says("main/report.json (a stored run of old.pt")
    assert numbers(stored.results) == numbers(stored.path / "live")
    first = stored.report()["evaluations"][0]
    assert (first["baseline"]["cost"], [each["role"] for each in first["recordings"]]) == (None, ["policy"])
    jsonschema.validate(
        stored.report(), json.loads((ROOT / "pytest_policyeval/reports/report.schema.json").read_text())
    )
    # The table knows the stored episodes for those of old.pt, and counts each once.
    assert main(["report", str(stored.results), str(stored.path / "main"), "--json"]) == 0


def test_compare_gives_the_same_from_two_folders(stored, monkeypatch, capsys):
    stored.write("test_a.py", SUITE)
    assert stored.run("--policy=new.pt", "--compare=old.pt", "--fail-if-worse").code == 1
    monkeypatch.chdir(stored.path)
    assert main(["compare", "policyeval-results", "main", "--fail-if-worse"]) == 1
    assert "worse than the baseline" in capsys.readouterr().out
    live = (
        numbers(stored.results)
        .replace("fail-if-worse-near", "fail-if-worse")
        .replace("fail-if-worse-far", "fail-if-worse")
    )
    assert numbers(stored.path / "policyeval-comparison") == live
    codes = [
        main(["compare", "policyeval-results", "main", *flags])
        for flags in ([], ["--tolerance=60%"], ["--tolerance=1%"])
    ]
    assert (codes, main(["compare", "main", "policyeval-results", "--fail-if-worse"])) == ([0, 0, 1], 0)
    before = files_in(stored.path / "main")
    assert (main(["compare", "policyeval-results", "main", "--out=main"]), files_in(stored.path / "main")) == (
        2,
        before,
    )


@pytest.mark.parametrize("in_marker", [False, True])
def test_a_run_that_would_replace_its_baseline_touches_nothing(stored, in_marker):
    flags = ["--policy=new.pt", "--policy-out=main", "--compare=./main/report.json"]
    if in_marker:
        stored.write("test_a.py", SUITE.replace("episodes=64", 'episodes=64, compare="main/report.json"'))
        flags.pop()
    before = files_in(stored.path / "main")
    run = stored.run(*flags)
    assert (run.code, run.says("would replace what it reads"), files_in(stored.path / "main")) == (2, True, before)


def test_a_changed_rule_is_refused_and_a_changed_comment_or_gate_is_not(stored):
    stored.write(
        "test_a.py", SUITE.replace("    reaches(episode)", "    reaches(episode)  # why"), GATES.replace("0.9", "0.95")
    )
    assert stored.run("--policy=new.pt", "--compare=main/report.json").code == 0
    helper = stored.path / "training_runs.py"
    helper.write_text(helper.read_text().replace("total_reward > 0", "total_reward > -0.5"))
    run = stored.run("--policy=new.pt", "--compare=main/report.json")
    assert (run.code, run.says("the rules changed in code (reaches)")) == (2, True)


def store(task=None, policy="old.pt", **options):
    options = {"rules": [reaches], "load": Constant, "episodes": 16, "batch": 8, "record": 0} | options
    return evaluate(policy, task or Reach(), out=options.pop("out", "main"), **options)


def against_stored(task=None, policy="new.pt", **options):
    return store(task, policy, compare="main/report.json", out="now", **options)


@pytest.fixture
def main_run(tmp_path):
    (tmp_path / "old.pt").write_text("0.9")
    (tmp_path / "new.pt").write_text("0.2")
    store()
    return tmp_path / "main"


def longer():
    task = Reach()
    task.time_limit = 0.2
    return task


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seed": 1}, "the seed was 0, and is 1"),
        ({"batch": 4}, "the batch's width was 8, and is 4"),
        ({"episodes": 17}, "has 16 episodes of Reach, and this run needs 17"),
        ({"clip": False}, "clip was not set, and is False"),
        ({"task": longer()}, r"the most steps was 1, and is 2; the task changed in parameters \(time_limit"),
        ({"task": {"Other": Reach()}}, "has no evaluation Other, so that would go uncompared"),
        ({"conditions": {"noise": vary.ObservationNoise(0, 1)}}, "the condition noise is new"),
        ({"rules": []}, "the list of rules was"),
    ],
)
def test_a_run_that_is_not_paired_is_refused_with_what_differs(main_run, options, message):
    with pytest.raises(PolicyEvalError, match=message):
        against_stored(**options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda report, each: report["versions"].update(mujoco="3.0.0"), r"mujoco was 3\.0\.0"),
        (lambda report, each: each["tested"].update(actions="sampled"), "the action mode was sampled"),
        (lambda report, each: each["tested"].update(engine="MuJoCo Warp"), "the engine was MuJoCo Warp"),
        (
            lambda report, each: each["tested"].update(adversary=each["result"]["checkpoint"]),
            r"the adversary was old\.pt",
        ),
        (lambda report, each: each["as_baseline"].update(usual_model="other"), "episode 0 starts in another model"),
    ],
)
def test_a_stored_run_from_another_setup_is_refused(main_run, change, message):
    report = json.loads((main_run / "report.json").read_text())
    change(report, report["evaluations"][0])
    (main_run / "report.json").write_text(json.dumps(report))
    with pytest.raises(PolicyEvalError, match=message):
        against_stored()


def edit_rows(path, change):
    with open(path, newline="") as file:
        rows = list(csv.DictReader(file))
    for row in rows:
        change(row)
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(reversed(rows))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda row: row.update(start="moved" + row["start"]), "episode 0 starts from another state"),
        (lambda row: row.update({"metric:spare": f"{float(row['metric:spare']):.7g}"}), "were rounded"),
        (lambda row: row.pop("check:reached"), "has no column check:reached"),
        (lambda row: row.update(success="false"), "success differs"),
    ],
)
def test_episodes_that_differ_or_were_edited_are_refused(main_run, change, message):
    edit_rows(main_run / "episodes.csv", change)
    with pytest.raises(PolicyEvalError, match=message):
        against_stored()


def test_fewer_episodes_and_early_stopping_use_the_first_of_the_stored_ones(main_run):
    edit_rows(main_run / "episodes.csv", lambda row: row.update({name: f" {cell}" for name, cell in row.items()}))
    assert against_stored(episodes=5).baseline.success == store(episodes=5, out="five").success
    store(episodes=200)
    with pytest.raises(GateFailed, match="by the sequential test, after"):
        against_stored(episodes=200, early_stop=True, fail_if_worse=True)
    with pytest.raises(PolicyEvalError, match="stopped Reach early"):
        store(episodes=8, compare="now/report.json")


def test_compare_refuses_a_run_that_lacks_an_evaluation(main_run, capsys):
    store({"Reach": Reach(), "far": Reach()}, out="both")
    assert main(["compare", "main", "both"]) == 2
    assert "lacks 'far' of both/report.json" in capsys.readouterr().err


def test_a_results_folder_as_the_baseline_is_told_to_name_its_report(stored):
    run = stored.run("--policy=new.pt", "--compare=main")
    assert (run.code, run.says("write main/report.json")) == (2, True)


def test_a_results_folder_as_the_baseline_and_as_the_output_stays_as_it_is(stored):
    before = (stored.path / "main/report.json").read_bytes()
    run = stored.run("--policy=new.pt", "--compare=main", "--policy-out=main")
    assert (run.code, (stored.path / "main/report.json").read_bytes()) == (2, before)


def test_a_results_folder_is_loaded_only_if_it_holds_a_checkpoint_too(main_run):
    def load(file):
        return Constant(SimpleNamespace(path=file.path / "old.pt"))

    expected = store(record=1, traces=True).success
    before = (main_run / "report.json").read_bytes()
    with pytest.raises(PolicyEvalError, match=r"write main/report\.json"):
        store(policy="new.pt", compare="main")
    assert (main_run / "report.json").read_bytes() == before
    shutil.copy("old.pt", main_run)
    assert store(policy="main", compare="main", load=load, out="now").baseline.success == expected


def test_a_changed_signal_of_an_environment_is_refused():
    def task(sign):
        return GymTask("CartPole-v1", max_steps=3, signals=lambda env, info: {"x": sign * env.state[0]})

    options = {"policy": "random", "rules": [], "load": None}
    store(task(1), **options)
    against_stored(task(1), **options)
    with pytest.raises(PolicyEvalError, match=r"the task changed in parameters \(sign from 1 to -1"):
        against_stored(task(-1), **options)


def test_a_stored_sweep_serves_and_one_that_it_lacks_is_refused(tmp_path, monkeypatch):
    options = {
        "task": LIFT,
        "rules": [lifted],
        "load": None,
        "conditions": ALL_THREE,
        "sweep": ["load=0:30:3", "ground"],
    }
    store(policy=strong, **options)
    store(policy=weak, compare=strong, out="live", **options)
    against_stored(policy=weak, **options)
    assert main(["compare", "now", "main"]) == 0
    assert numbers(tmp_path / "now") == numbers(tmp_path / "live") == numbers(tmp_path / "policyeval-comparison")
    with pytest.raises(PolicyEvalError, match=r"has no episode 0 of Lift with load = 20\.0"):
        against_stored(policy=weak, **options | {"sweep": "load=0:20:2"})


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: ("\ufeff" + text).replace(",", ";").replace(";true;", ";TRUE;").replace(";false;", ";FALSE;"),
        lambda text: text.partition("\n")[0].upper() + "\n" + text.partition("\n")[2],
    ],
    ids=["by a spreadsheet", "with its header in capitals"],
)
def test_an_explored_csv_that_was_saved_again_gives_the_same_sweep(saved, tmp_path):
    options = {"task": LIFT, "rules": [lifted], "load": None, "conditions": ALL_THREE, "sweep": "load=0:30:3"}
    store(policy=strong, **options)
    against_stored(policy=weak, **options)
    expected = (tmp_path / "now/explored.csv").read_bytes()
    stored = tmp_path / "main/explored.csv"
    stored.write_text(saved(stored.read_text(encoding="utf-8")), encoding="utf-8")
    against_stored(policy=weak, **options)
    assert (tmp_path / "now/explored.csv").read_bytes() == expected


def test_a_search_for_a_regression_needs_the_checkpoint():
    options = {"task": Ledge(), "policy": mended, "rules": [stays_on], "load": None, "conditions": CONDITIONS}
    store(**options)
    with pytest.raises(PolicyEvalError, match="which a stored run lacks"):
        against_stored(gates=[lambda evaluation: evaluation.search(regression=True).require_none()], **options)


def test_a_run_of_the_first_release_is_compared_with_a_notice(tmp_path, monkeypatch):
    first = shutil.copytree(ROOT / "tests" / "released" / "1", tmp_path / "first")
    monkeypatch.syspath_prepend(first)
    monkeypatch.delitem(sys.modules, "task", raising=False)
    from task import Block, Solves

    report = json.loads((first / "results" / "report.json").read_text())
    del report["versions"]["mujoco"]
    # Another MuJoCo may compile the model otherwise.
    evaluate("noop", Block(), episodes=1, out="today", record=0)
    (today,) = json.loads((tmp_path / "today" / "report.json").read_text())["evaluations"]
    report["evaluations"][0]["tested"]["model_sha256"] = today["tested"]["model_sha256"]
    (first / "results" / "report.json").write_text(json.dumps(report))
    with pytest.warns(UserWarning, match="Not everything could be checked.*the rules' code"):
        evaluation = evaluate(
            first / "old.txt", Block(), load=Solves, episodes=8, batch=8, compare=first / "results/report.json"
        )
    solved = int((first / "old.txt").read_text())
    assert (evaluation.baseline.success.count, evaluation.compare().regressed) == (6, tuple(range(solved, 6)))
    assert main(["compare", str(first / "results"), str(first / "results"), f"--out={tmp_path / 'both'}"]) == 0
    assert json.loads((tmp_path / "both" / "report.json").read_text())["time"] is None
