"""--policy-early-stop. The stopping points are those that test_sequential.py checks against reference values."""

import json
import subprocess
import sys
from importlib.resources import files

import jsonschema
import pytest
from toys import RULE

# Against solves_all, every fifth episode regresses. With a horizon of 200, that is `worse` at episode 40.
EVALUATION = (
    RULE.replace("episodes=100", "episodes=200, batch=16")
    + """
class Slips(Solves):
    def __call__(self, observation):
        return np.where(self.seeds % 5 == 4, -1.0, 1.0)[:, None]

slips, solves_all, also_all = Slips("slips"), Solves(1000), Solves(999)
"""
)
REGRESSION = "--policy=test_eval:slips", "--compare=test_eval:solves_all", "--policy-early-stop"


def batches(project):
    return len((project.path / "batches.txt").read_text().splitlines())


def comparable(report):
    for evaluation in report["evaluations"]:
        for side in ("result", "baseline"):
            evaluation[side].pop("cost")
    return report["evaluations"], report["suites"]


def test_a_regression_stops_the_run_at_the_same_episode_with_any_workers(project):
    project.write("test_eval.py", EVALUATION)
    run = project.run(*REGRESSION, "--fail-if-worse", "--policy-traces", BATCH_LOG="batches.txt")
    assert (run.code, batches(project)) == (1, 2 * 3)
    assert run.says("Stopped early, after 40 of 200", "160 skipped", "8 missed")
    report, rows = project.report(), project.csv_bytes()
    jsonschema.validate(
        report, json.loads(files("pytest_policyeval.reports").joinpath("report.schema.json").read_text())
    )
    (evaluation,) = report["evaluations"]
    assert (evaluation["planned"], evaluation["stopped_early"], len(project.rows())) == (200, True, 80)
    assert (evaluation["result"]["succeeded"], evaluation["comparison"]["verdict"]) == (32, "worse")
    intervals = [evaluation["result"], evaluation["comparison"], evaluation["result"]["metrics"]["total_reward"]]
    assert (
        {each[end] for each in intervals for end in ("low", "high")} == {evaluation["comparison"]["p_value"]} == {None}
    )
    texts = [run.output, *((project.results / name).read_text() for name in ("summary.md", "junit.xml"))]
    texts.append((project.results / "report.html").read_text().partition("<script")[0])
    assert [word for text in texts for word in (", likely", "its likely", "p = ", " nan", '"nan') if word in text] == []

    table = [sys.executable, "-c", "from pytest_policyeval.cli.main import main; main()", "report", project.results]
    printed = subprocess.run(table, capture_output=True, text=True, check=True).stdout
    assert ("stopped early" in printed, "80.0 [" in printed) == (True, False)

    (project.path / "batches.txt").unlink()
    assert project.run(*REGRESSION, "--fail-if-worse", "--policy-traces", "-n2", BATCH_LOG="batches.txt").code == 1
    assert (project.csv_bytes(), comparable(project.report())) == (rows, comparable(report))
    assert batches(project) <= 2 * 4
    assert len(list(project.results.glob("traces/*/policy/*"))) == 40


@pytest.mark.parametrize(
    ("policy", "gates", "code", "episodes"),
    [
        ("also_all", ["evaluation.require_not_worse(tolerance=0.1)"], 0, 70),
        ("also_all", ["evaluation.require_not_worse()"], 0, 200),
        ("also_all", ["evaluation.require_success(0.25)", "evaluation.require_not_worse(tolerance=0.1)"], 0, 70),
        ("slips", ["evaluation.require_success(0.9)"], 1, 105),
        ("slips", ["evaluation.require_not_worse(tolerance=0.1)"], 1, 40),
        # 0.5 ** 10 is the first power that is under 0.025 * t / 200.
        ("also_all", ["evaluation.require_success(0.5, proven=True)"], 0, 10),
        ("also_all", ["evaluation.require_success(1, proven=True)"], 1, 200),
        ("slips", ["evaluation.require_not_worse()", "assert evaluation.success.low > 0.7"], 1, 200),
        ("slips", ["evaluation.require_metric('steps', at_least=1)"], 0, 200),
        ("slips", ["pytest.skip()"], 0, 200),
        ("slips", [], 0, 200),
    ],
)
def test_rows_end_at_the_last_episode_that_any_gate_needed(project, policy, gates, code, episodes):
    project.write("test_eval.py", EVALUATION, *(f"def test_{n}(evaluation): {gate}" for n, gate in enumerate(gates)))
    assert project.run(f"--policy=test_eval:{policy}", *REGRESSION[1:]).code == code
    evaluation = project.evaluation()
    assert (evaluation["result"]["episodes"], evaluation["stopped_early"]) == (episodes, episodes < 200)
    assert (evaluation["result"]["low"] is None) == (episodes < 200)


def test_a_suite_stops_after_a_whole_round_and_failures_are_recorded_under_x(project):
    several = EVALUATION.replace("task=Slider(), episodes=200", "task={'a': Slider(), 'b': Slow()}, episodes=100")
    several = several.replace("pytestmark", "class Slow(Slider):\n    timestep = 0.05\n\npytestmark")
    project.write("test_eval.py", several, "def test_all(suite): suite.require_success(0.9)")
    assert project.run(*REGRESSION, "-x", "--policy-record=1", MUJOCO_GL="disabled").code == 1
    report = project.report()
    # The 21st failure is in the 55th round.
    assert [each["result"]["episodes"] for each in (*report["evaluations"], *report["suites"])] == [55, 55, 110]
    assert all(each["recordings"] for each in report["evaluations"])


def test_a_stopped_run_is_no_score(project):
    project.write("test_eval.py", EVALUATION)
    run = project.run(*REGRESSION, "--policy-leaderboard=board.json")
    assert (run.code, run.says("no score for a leaderboard")) == (2, True)
