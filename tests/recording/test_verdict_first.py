"""Few recordings get camera frames, and whatever stops the recordings leaves the verdict."""

import json
import signal
from dataclasses import replace

import pytest
from harness import slow
from summaries import row
from toys import RULE, Slider, Solves

from pytest_policyeval import evaluate
from pytest_policyeval.recording.selection import choose
from pytest_policyeval.results.result import Result
from pytest_policyeval.schema.recordings import BEYOND_VIDEO_LIMIT

# Without the harness's --policy-record=0, and with no time spent on rendering.
DEFAULTS = {"PYTEST_ADDOPTS": "", "MUJOCO_GL": "off"}
SUITE = """
tasks = {"good": Slider(), "bad": Slider(), "worse": Slider()}
policies = {"good": Solves(20), "bad": Solves(15), "worse": Solves(5)}
pytestmark = pytest.mark.policyeval(task=tasks, policy=policies, episodes=20)
"""
TROUBLE = """
import os, signal, time
import pytest_policyeval.recording.recorder as recorder

def replay(runner, job, heartbeat, timed):
    # With workers, the verdict may come a moment after the first job.
    while "Recording now" not in open("../output.txt").read():
        time.sleep(0.01)
    {trouble}

recorder._replay = replay
"""


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], [0, 2, 1]),
        (["--policy-record=2"], [2, 2, 2]),
        slow(["--policy-record=2", "--policy-video=5"], [1, 2, 2]),
        slow(["--policy-video=all"], [3, 5, 10]),
        slow(["--policy-video=0"], [0, 0, 0]),
    ],
)
def test_failures_get_the_frames_first(project, flags, expected):
    project.write("test_eval.py", RULE, SUITE)
    run = project.run(*flags, **DEFAULTS)
    recordings = [each["recordings"] for each in project.report()["evaluations"]]
    assert [sum(each["no_video"] != BEYOND_VIDEO_LIMIT for each in own) for own in recordings] == expected
    assert (run.code, run.says("beyond the limit")) == (0, False)


def test_a_bad_number_of_videos_is_refused(project):
    run = project.run("--policy=noop", "--policy-video=some")
    assert (run.code, run.says("--policy-video, unless it is all, must be")) == (2, True)


@pytest.mark.parametrize(
    ("trouble", "flags", "code", "why"),
    [
        ("os.killpg(0, signal.SIGINT); time.sleep(60)", [], 1, "SIGINT"),
        ("os.killpg(0, signal.SIGINT); time.sleep(60)", ["-n2"], 1, ""),
        ("with timed(): time.sleep(60)", ["--policy-timeout=2", "--require-success=0.1"], 0, "timed out"),
        slow("os.kill(os.getpid(), signal.SIGTERM); time.sleep(60)", ["-x"], 1, "SIGTERM"),
        slow("os.kill(os.getpid(), signal.SIGKILL)", ["-n1"], 1, "was lost"),
    ],
)
def test_stopping_the_recordings_leaves_the_verdict(project, trouble, flags, code, why):
    project.write("conftest.py", TROUBLE.format(trouble=trouble))
    project.write("test_eval.py", RULE)
    run = project.run("--policy=toys:solves_70", "--require-success=0.9", *flags, **DEFAULTS)
    verdict = "FAILED require-success" if code else "1 gate passed"
    assert (run.code, run.says(f"policyeval: {verdict}. Recording now", "succeeded in 70 of 100")) == (code, True)
    notices = [each["text"] for each in project.evaluation()["notices"] if each["kind"] == "not recorded"]
    assert why in notices[0]
    assert (project.report()["passed"], project.evaluation()["recordings"]) == (not code, [])


VETO = """
def pytest_sessionfinish(session):
    if session.exitstatus == 0:
        session.exitstatus = 1
"""
CTRL_C = "os.killpg(0, signal.SIGINT); time.sleep(60)"


def test_another_plugins_failure_stands(project):
    project.write("conftest.py", TROUBLE.format(trouble=CTRL_C), VETO)
    project.write("test_eval.py", RULE)
    assert project.run("--policy=toys:solves_70", "--require-success=0.1", **DEFAULTS).code == 1


def test_stopping_at_the_first_of_several_evaluations_has_its_verdict_too(project):
    project.write("conftest.py", TROUBLE.format(trouble=CTRL_C))
    project.write("test_eval.py", RULE, SUITE, "def test_gate(evaluation): assert evaluation.success.rate > 0.9")
    run = project.run("-x", "-k", "gate", **DEFAULTS)
    assert (run.code, run.says("policyeval: FAILED test_gate"), project.has_report()) == (1, True, True)


LAST_TEST_CRASHES = """
import os, time

def test_last(worker_id):
    if worker_id == "gw1":
        while not os.path.exists("recording"):
            time.sleep(0.01)
        time.sleep(0.5)
        os._exit(9)
"""
NOTES_RECORDING = """
import pytest_policyeval.recording.recorder as recorder
recorder._replay = lambda *_: open("recording", "w").close() or {}
"""


def test_there_is_no_verdict_while_a_worker_still_runs_a_test(project):
    project.write("conftest.py", NOTES_RECORDING)
    project.write("test_eval.py", RULE, LAST_TEST_CRASHES)
    run = project.run("--policy=toys:solves_70", "--episodes=4", "-n2", "--dist=each", **DEFAULTS)
    assert (run.code, run.says("Recording now"), run.says("gw1 was lost")) == (2, False, True)


BROKEN_START = """
import numpy as np, pytest
from toys import Slider, Solves

class Broken(Slider):
    def reset(self, sim):
        sim.qpos[:] = np.nan

pytestmark = pytest.mark.policyeval(task=Broken(), policy=Solves(4), episodes=2)
set_ups = []

@pytest.fixture(scope="module")
def port():
    set_ups.append(1)
    assert len(set_ups) <= {most}, "the port is in use"

@pytest.mark.success_rule
def test_lasts(episode, port):
    assert episode.survived
"""


@pytest.mark.parametrize(("set_ups", "recordings"), [(1, 0), (2, 2)])
def test_a_fixture_that_fails_for_the_recordings_or_a_pose_that_is_no_number_costs_no_report(
    project, set_ups, recordings
):
    project.write("test_eval.py", BROKEN_START.format(most=set_ups))
    assert (project.run(**DEFAULTS).code, len(project.evaluation()["recordings"])) == (0, recordings)


def test_evaluate_writes_its_reports_before_it_passes_a_ctrl_c_on(tmp_path, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt(signal.SIGINT)

    def forward(episode):
        assert episode.final["v"] > 0

    monkeypatch.setattr("pytest_policyeval.recording.recorder._replay", interrupted)
    with pytest.raises(KeyboardInterrupt):
        evaluate(Solves(15), Slider(), rules=[forward], episodes=20, out=tmp_path / "out")
    (evaluation,) = json.loads((tmp_path / "out" / "report.json").read_text())["evaluations"]
    assert evaluation["result"]["rate"] == 0.75


def test_a_rare_ending_is_recorded_though_its_reward_is_the_highest():
    def failure(number):
        return replace(row(number, False), total_reward=number, ending="fell" if number == 29 else "left")

    policy = Result([failure(number) for number in range(30)], ("rule",))
    baseline = Result([row(number, number in (20, 29)) for number in range(30)], ("rule",))
    chosen = choose({"policy": policy, "baseline": baseline}, 3)
    assert [each.row.number for each in chosen if each.role == "policy"] == [0, 20, 29]
    assert [each.row.number for each in choose({"policy": policy}, 2)] == [0, 29]
