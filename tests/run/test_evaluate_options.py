"""`evaluate()` has what the flags have."""

import json
import signal
import time

import numpy as np
import pytest
from toys import RULE, Slider, Solves

from pytest_policyeval import EvalTool, GateFailed, Monitor, PolicyEvalError, Suite, evaluate


def moves(episode):
    episode.check("lasted", episode.survived)
    episode.check("forward", episode.final["v"] > 0)


def run(count=70, **keywords):
    return evaluate(Solves(count), keywords.pop("task", Slider()), rules=moves, **{"record": 0, **keywords})


def report(folder):
    return json.loads((folder / "report.json").read_text())


def test_a_missed_gate_is_raised_after_the_others_have_run_and_the_reports_are_written(tmp_path):
    def lenient(evaluation):
        evaluation.require_success(0.5)

    with pytest.raises(GateFailed, match="70 of 100"):
        run(require_success=0.9, gates=[lenient], out=tmp_path)
    written = report(tmp_path)
    gates = [(gate["name"], gate["status"]) for gate in written["evaluations"][0]["gates"]]
    assert (written["passed"], gates) == (False, [("require-success", "failed"), ("lenient", "passed")])


def test_the_comparing_keywords_gate_as_their_flags_do():
    with pytest.raises(GateFailed, match="worse than"):
        run(85, compare=Solves(100), fail_if_worse=True)
    run(85, compare=Solves(100), tolerance=0.3)
    with pytest.raises(PolicyEvalError, match="needs a baseline"):
        run(fail_if_worse=True)


def test_it_stops_early_at_the_episode_where_pytest_does(project, tmp_path):
    project.write("test_a.py", RULE)
    flags = ("--episodes=1000", "--policy-batch=10", "--policy-early-stop", "--fail-if-worse")
    assert project.run("--policy=toys:solves_70", "--compare=toys:solves_100", *flags).code == 1
    with pytest.raises(GateFailed, match="by the sequential test"):
        run(compare=Solves(100), episodes=1000, batch=10, early_stop=True, fail_if_worse=True, out=tmp_path / "out")
    (ours,) = report(tmp_path / "out")["evaluations"]
    assert ours["tested"]["episodes"] == project.evaluation()["tested"]["episodes"] < 100


def test_no_gate_can_be_added_after_an_early_stop():
    evaluation = run(1000, episodes=1000, early_stop=True, gates=[lambda it: it.require_success(0.9, proven=True)])
    assert evaluation.success.n < 100
    for gate in (lambda: evaluation.require_success(0.5), lambda: evaluation.require_metric("steps", at_least=1)):
        with pytest.raises(PolicyEvalError, match="stopped early"):
            gate()


def test_out_is_below_the_home_folder_as_the_other_paths_are(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    run(out="~/results")
    assert report(tmp_path / "home" / "results")["evaluations"][0]["result"]["succeeded"] == 70
    assert not (tmp_path / "~").exists()


def test_verify_is_a_gate():
    run(verify=True)
    with pytest.raises(GateFailed, match="doing nothing succeeded"):
        evaluate(Solves(70), Slider(), rules=lambda episode: None, verify=True)


def test_a_policy_that_hangs_times_out_and_the_signal_is_given_back():
    def hangs(observation):
        while True:
            time.sleep(0.01)

    handler = signal.getsignal(signal.SIGURG)
    with pytest.raises(PolicyEvalError, match=r"episodes 0 to 3 of Slider timed out.*timeout, 1\.5 s"):
        evaluate(hangs, Slider(), episodes=4, batch=4, timeout=1.5)
    assert signal.getsignal(signal.SIGURG) == handler


def test_several_tasks_or_splits_make_a_suite():
    class Split(Slider):
        splits = ("near", "far")

        def reset(self, sim):
            sim.qpos[:] = sim.rng.uniform(0, 1, 1) + (sim.split == "far")

    tasks, policies = {"a": Split(), "b": Split()}, {"a": Solves(70), "b": Solves(100)}
    suite = evaluate(policies, tasks, splits=Split.splits, rules=moves, gates=[lambda it: it.require_success(0.85)])
    assert isinstance(suite, Suite)
    counts = {name: each.success.count for name, each in suite.evaluations.items()}
    assert counts == {"a-near": 70, "a-far": 70, "b-near": 100, "b-far": 100}


class Lines(EvalTool):
    def run_evaluation(self, output_dir):
        with open(f"{output_dir}/episodes.csv") as file:
            return self.format_result(len(file.readlines()))


def test_traces_prices_tools_and_the_leaderboard(tmp_path):
    class Paid(Solves):
        tokens = 0

        def __call__(self, observation):
            self.tokens += 1000
            return np.ones((len(observation), 1))

        def usage(self):
            return {"model": "planner", "prompt_tokens": self.tokens, "completion_tokens": 0}

    (tmp_path / "prices.json").write_text('{"planner": {"prompt": 3.0, "completion": 15.0}}')
    files = {"out": tmp_path / "out", "prices": tmp_path / "prices.json", "leaderboard": tmp_path / "board.json"}
    evaluate(Paid(0), Slider(), rules=moves, episodes=4, batch=4, traces=True, tools=[Lines], record=0, **files)
    assert len(list((tmp_path / "out" / "traces").rglob("physics.jsonl"))) == 4
    assert report(tmp_path / "out")["evaluations"][0]["result"]["cost"]["dollars"] == pytest.approx(10_000 * 3e-6)
    assert [entry["metric"] for entry in json.loads((tmp_path / "board.json").read_text())] == [5]


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"traces": True}, "needs a results folder"),
        ({"early_stop": True}, "there is none"),
        ({"adversary": ["noop", "random"]}, "one adversary"),
        ({"split": "a", "splits": ["a"]}, "Give one of them"),
        ({"gates": [0.9]}, "a gate is a function"),
        ({"timeout": 0}, "seconds above 0"),
    ],
)
def test_arguments_that_cannot_work_are_refused(keywords, words):
    with pytest.raises(PolicyEvalError, match=words):
        run(**keywords)


async def never_awaited(evaluation):
    evaluation.require_success(0.9)


def never_iterated(evaluation):
    yield evaluation.require_success(0.9)


@pytest.mark.parametrize(
    ("gate", "message"),
    [
        (lambda evaluation: evaluation.success.rate >= 0.9, "returned False"),
        (never_awaited, "its body never ran"),
        (never_iterated, "its body never ran"),
        (None, "a gate is a function"),
    ],
)
def test_a_gate_that_could_not_fail_is_refused(gate, message):
    with pytest.raises(PolicyEvalError, match=message):
        run(gates=gate)


def test_a_gate_that_returns_false_fails_under_pytest_too(project):
    project.write("test_a.py", RULE + "\ndef test_gate(evaluation):\n    return evaluation.success.rate >= 0.9\n")
    assert project.run("--policy=toys:solves_70", "-Wignore").code == 1
    assert "returned False" in project.evaluation()["gates"][0]["message"]
    # That one release fails any test that returns a value.
    if pytest.__version__ != "8.4.0":
        assert project.run("--policy=toys:solves_100", "-Wignore").code == 0


def test_a_bare_assert_in_a_gate_is_a_missed_gate_with_a_message(tmp_path):
    def strict(evaluation):
        raise AssertionError

    with pytest.raises(GateFailed, match="an assert in the gate strict"):
        run(gates=[strict], out=tmp_path)
    assert "strict" in report(tmp_path)["evaluations"][0]["gates"][0]["message"]


def test_what_a_gate_kept_simulates_nothing_after_the_call():
    kept = []
    run(100, gates=[kept.append], require_success=0.1, early_stop=True, batch=10)
    with pytest.raises(PolicyEvalError, match="has ended"):
        _ = kept[0].success


@pytest.mark.filterwarnings("ignore:.*distinct episodes")
def test_a_monitor_reads_a_suite_and_refuses_an_early_stop():
    monitor = Monitor("eval/success_rate", mode="max")
    assert monitor.update(run(task={"a": Slider(), "b": Slider()}))
    with pytest.raises(PolicyEvalError, match="stopped early"):
        monitor.update(run(100, require_success=0.03, early_stop=True))
    assert monitor.best == 0.7


def test_no_task_takes_the_name_of_the_suite():
    with pytest.raises(PolicyEvalError, match="Rename that task"):
        run(task={"suite": Slider(), "b": Slider()})


def test_a_task_whose_name_cannot_be_set_and_a_policy_that_is_a_dict_still_run():
    class Named(Slider):
        @property
        def name(self):
            return "named"

    class Table(dict):
        def __call__(self, observations):
            return np.ones((len(observations), 1))

    evaluation = evaluate(Table(gain=1), Named(), rules=moves, episodes=4)
    assert (evaluation.task, evaluation.success.rate) == ("named", 1)


def test_trust_as_text_is_refused():
    with pytest.raises(PolicyEvalError, match="trust must be True or False, not 'false'"):
        evaluate("noop", Slider(), trust="false")


def test_video_limits_the_recordings_that_get_frames(tmp_path):
    evaluate("noop", Slider(), episodes=2, record=2, video=1, out=tmp_path / "out")
    suffixes = [path.suffix for path in (tmp_path / "out" / "recordings").iterdir()]
    assert (suffixes.count(".mcap"), suffixes.count(".mp4")) == (2, 1)
