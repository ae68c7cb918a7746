"""Several tasks and splits under one marker, and what each episode costs and leaves behind."""

import json
from importlib.resources import files
from xml.etree import ElementTree

import jsonschema
import numpy as np
import pytest
from harness import slow
from toys import RULE

SUITE = """
class Hills(Slider):
    splits, labels, tracked = ("flat", "steep"), {"category": "<rails>", "difficulty": 2}, "block"

    def act(self, sim, action):
        sim.ctrl[:] = action - (sim.split == "steep") * (np.array(sim.seeds)[:, None] % 2) * 2

tasks = {"70": Hills(), "85": Hills()}
pytestmark = pytest.mark.policyeval(task=tasks, splits=["flat", "steep"], policy="toys:solves_{task}")

def test_pooled(suite):
    assert suite.evaluations[next(iter(suite.evaluations))].task == "70"
    suite.require_success(0.6)

def test_each(evaluation):
    evaluation.require_metric("path_length_m", at_most=1)
"""


def counts(project):
    report = project.report()
    return {each["name"]: each["result"]["succeeded"] for each in report["evaluations"] + report["suites"]}


@pytest.mark.parametrize("workers", [(), slow(("-n", "2"))])
def test_a_suite_pools_its_tasks_and_splits_in_every_report(project, workers):
    project.write("test_eval.py", RULE, SUITE)
    run = project.run("--compare=toys:solves_100", "-v", *workers)
    assert run.code == 1
    assert counts(project) == {"70-flat": 70, "70-steep": 35, "85-flat": 85, "85-steep": 43, "test_eval suite": 233}
    assert run.says(
        "test_moves[85-steep-episode-64]", "test_each[70-flat]", "policyeval: test_eval suite", "233 of 400"
    )
    report = project.report()
    jsonschema.validate(report, json.loads((files("pytest_policyeval.reports") / "report.schema.json").read_text()))
    (suite,) = report["suites"]
    assert (suite["comparison"]["verdict"], len(suite["comparison"]["regressed"])) == ("worse", 300 - 233)
    assert [(gate["name"], gate["status"]) for gate in suite["gates"]] == [("test_pooled", "failed")]
    assert "65 episodes of 70-steep" in suite["gates"][0]["message"]
    assert report["evaluations"][1]["labels"] == {"category": "<rails>", "difficulty": "2"}
    junit = ElementTree.parse(project.results / "junit.xml")
    assert junit.find("testsuite[@name='test_eval suite']/testcase/failure") is not None
    assert junit.find(".//property[@name='metric:path_length_m:low']") is not None
    for name in ("report.html", "summary.md"):
        text = (project.results / name).read_text()
        assert all(phrase in text for phrase in ("1 of 5 gates failed", "test_pooled", "233 of 400", "path_length_m"))
    assert float(project.rows()[0]["metric:path_length_m"]) == pytest.approx(0.55)


def test_a_flag_chooses_splits_and_its_replay_finds_the_episode(project):
    project.write("test_eval.py", RULE, SUITE)
    run = project.run("--policy-split=steep")
    assert counts(project) == {"70-steep": 35, "85-steep": 43, "test_eval suite (only steep)": 78}
    assert project.run(*run.commands()[0]).says("REPLAY 70-steep episode", "missed 'forward'")
    assert project.run("--policy-split=step").says("no split 'step'. It has: 'flat', 'steep'")


def test_selecting_a_suites_gate_runs_all_of_it_and_a_part_is_no_suite(project):
    project.write("test_eval.py", RULE, SUITE)
    project.run("-k", "pooled")
    assert counts(project)["test_eval suite"] == 233
    project.run("-k", "each and 70")
    assert counts(project) == {"70-flat": 70, "70-steep": 35}


TALKS = """
import time, numpy as np
from pytest_policyeval import PerEpisode

class Talks:
    calls = 0

    def __init__(self, **extra):
        self.extra = extra

    def __call__(self, observation):
        self.calls += 1
        time.sleep(0.002)
        return np.ones((*observation.shape[:-1], 1))

    def usage(self):
        each = {"prompt_tokens": 1000, "completion_tokens": 50, "cached_tokens": 400, **self.extra}
        return {"model": "m", **{name: amount * self.calls for name, amount in each.items()}}

batched, single = Talks(), PerEpisode(lambda task: Talks(dollars=0.01))
"""


def test_tokens_dollars_and_latency(project):
    project.write("test_eval.py", RULE)
    project.write("talks.py", TALKS)
    project.write("prices.json", '{"m": {"prompt": 3, "completion": 15, "cached": 0.5}}')
    flags = "--policy=talks:batched", "--compare=talks:single", "--episodes=6", "--policy-batch=2"
    run = project.run(*flags, "--policy-prices=prices.json", "--policy-record=1", MUJOCO_GL="off")
    batched, single = (project.evaluation()[side]["cost"] for side in ("result", "baseline"))
    assert [batched[f"{kind}_tokens"] for kind in ("prompt", "completion", "cached")] == [30_000, 1_500, 12_000]
    assert batched["dollars"] == pytest.approx(30 * (600 * 3 + 400 * 0.5 + 50 * 15) / 1e6)
    assert (single["prompt_tokens"], single["dollars"]) == (60_000, pytest.approx(0.6))
    assert 0.002 <= batched["latency_median_s"] <= batched["latency_p99_s"] < batched["wall_s"]
    assert run.says("30,000 prompt tokens", "$0.0825")
    project.write("prices.json", '{"other": {"prompt": 3, "completion": 15}}')
    assert project.run(*flags, "--policy-prices=prices.json").says("The price table has no model 'm'")
    assert project.evaluation()["result"]["cost"]["dollars"] is None
    project.write("prices.json", '{"m": {"input": 3}}')
    assert project.run(*flags, "--policy-prices=prices.json").code == 2


@pytest.mark.parametrize("workers", [(), slow(("-n", "2"))])
def test_traces_are_written_for_each_episode_and_removed_by_the_next_run(project, workers):
    task = (
        "class Seen(Slider):\n    tracked = robot = 'block'\npytestmark = pytest.mark.policyeval(task=Seen(), batch=2)"
    )
    project.write("test_eval.py", RULE, task)
    assert (
        project.run("--policy=toys:solves_70", "--compare=noop", "--episodes=5", "--policy-traces", *workers).code == 0
    )
    root = project.results / project.evaluation()["traces"]
    assert len(list(root.glob("*/episode-*/*"))) == 2 * 5 * 2
    lines = [json.loads(line) for line in (root / "policy/episode-3/physics.jsonl").read_text().splitlines()]
    start = np.random.default_rng(3).uniform()
    assert [line["position"][0] for line in lines] == pytest.approx([start + 0.005 * k * (k + 1) for k in range(11)])
    assert (lines[-1]["time"], lines[-1]["max_contact_force"]) == (1, 0)
    result = json.loads((root / "baseline/episode-3/result.json").read_text())
    assert (result["success"], result["digest"]) == (False, project.rows()[7]["digest"])
    assert project.run("--policy=noop", "--episodes=5").code == 0
    assert not (project.results / "traces").exists()


def test_splits_that_repeat_each_other_do_not_make_a_difference_clear(project):
    task = "class Same(Slider):\n    splits = ('a', 'b', 'c')\n"
    marker = "pytestmark = pytest.mark.policyeval(task=Same(), splits=Same.splits)"
    project.write("test_eval.py", RULE, task, marker, "def test_better(suite): suite.require_better()")
    flags = "--policy=toys:solves_70", "--compare=noop"
    run = project.run(*flags, "--episodes=2")
    assert run.code == 2
    assert run.says("2 episodes that are not copies of each other can never show a difference")
    run = project.run(*flags, "--episodes=8")
    assert run.says("NOTICE The 24 episodes of test_eval suite were 8 distinct episodes")
    assert not run.says("Nothing gates")
    assert all("8 distinct episodes" in (project.results / name).read_text() for name in ("report.html", "summary.md"))


PLANS = """
import numpy as np

class Plans:
    tokens, model = 0, "m"

    def reset(self, seeds):
        self.tokens += 1000 * len(seeds)

    def __call__(self, observation):
        return np.ones((len(observation), 1))

    def usage(self):
        return {"model": self.model, "prompt_tokens": self.tokens}

class Zeroes(Plans):
    def reset(self, seeds):
        self.tokens = 0

    def __call__(self, observation):
        self.tokens += 1
        return super().__call__(observation)

class Switches(Plans):
    def __call__(self, observation):
        self.model = f"m{self.tokens}"
        return super().__call__(observation)
"""


def test_tokens_spent_in_reset_count_and_totals_are_never_split_by_guess(project):
    project.write("test_eval.py", RULE)
    project.write("plans.py", PLANS)
    project.run("--policy=plans:Plans", "--compare=plans:Zeroes", "--episodes=8", "--policy-batch=2")
    assert [project.evaluation()[side]["cost"]["prompt_tokens"] for side in ("result", "baseline")] == [8000, 40]
    assert project.run("--policy=plans:Switches").says("usage() changed its model")
