"""A suite's evaluations share their seeds, unless the marker gives each its own."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from scipy.stats import binomtest

from pytest_policyeval import GymTask, PolicyEvalError, evaluate
from pytest_policyeval.schema.plan import EvaluationPlan, refuse_overlapping_seeds

VARIANTS = """
import numpy as np
import pytest
from toys import Counter
from pytest_policyeval import GymTask

def old(observation):
    return np.full((len(observation), 1), -1.0)

def new(observation):
    return np.full((len(observation), 1), 1.0)

class Variant(Counter):
    def __init__(self, k):
        self.k = k

    def outcome(self, action):
        far_left = self.np_random.uniform() < 0.3
        luck = np.random.default_rng([self.episode_seed, self.k]).uniform()
        solved = (luck < 0.95 and not far_left) if action[0] > 0 else luck < 0.8
        return luck, True, False, {"solved": bool(solved)}

tasks = {f"v{k}": GymTask(Variant, env_kwargs={"k": k}) for k in range(COUNT)}
pytestmark = pytest.mark.policyeval(task=tasks, KEYWORDS)

@pytest.mark.success_rule
def test_solved(episode):
    episode.check("solved", episode.final["solved"])

def test_overall(suite):
    suite.require_not_worse(optional=True)
"""


def variants(project, count, keywords):
    project.write("test_a.py", VARIANTS.replace("COUNT", str(count)).replace("KEYWORDS", keywords))


def seeds_by_evaluation(project):
    seeds = {}
    for row in project.rows():
        seeds.setdefault(row["evaluation"], []).append(int(row["seed"]))
    return seeds


def test_a_suite_that_wins_most_seeds_and_loses_overall_is_worse_with_early_stopping(project):
    variants(project, 10, "episodes=200")
    run = project.run("--policy=test_a:new", "--compare=test_a:old", "-k", "overall", "--policy-early-stop")
    assert run.code == 1
    assert project.report()["suites"][0]["comparison"]["verdict"] == "worse"
    # The two sides differ only in what the rule reads.
    assert not run.says("the same checkpoint")


def test_independent_seeds_follow_from_each_name_alone(project):
    variants(project, 3, 'episodes=20, seeds="independent"')
    assert project.run("--policy=test_a:new", "--policy-cache=kept").code == 0
    three = seeds_by_evaluation(project)
    assert len({seed for own in three.values() for seed in own}) == 60
    variants(project, 2, 'episodes=20, seeds="independent"')
    project.run("--policy=test_a:new", "-k", "v1")
    assert seeds_by_evaluation(project) == {"v1": three["v1"]}
    variants(project, 3, "episodes=20")
    project.run("--policy=test_a:new", "--policy-cache=kept")
    assert list(seeds_by_evaluation(project).values()) == [list(range(20))] * 3


def test_evaluate_runs_the_same_independent_seeds(project):
    project.write(
        "test_a.py",
        """
        import pytest
        pytestmark = pytest.mark.policyeval(task="CartPole-v1", episodes=4, seeds="independent")
        def test_runs(evaluation):
            evaluation.require_metric("steps", at_least=1)
        """,
    )
    project.run("--policy=noop")
    evaluation = evaluate("noop", GymTask("CartPole-v1"), episodes=4, batch=4, seeds="independent")
    assert [[row.seed for row in evaluation.episodes]] == list(seeds_by_evaluation(project).values())
    assert evaluation.episodes[0].seed != 0


@pytest.mark.parametrize("seeds", ["shared", "independent"])
def test_every_pooled_range_allows_for_shared_seeds(project, seeds):
    variants(project, 4, f'episodes=50, seeds="{seeds}"')
    project.run("--policy=test_a:new", "--policy-leaderboard=board.json")
    result = project.report()["suites"][0]["result"]
    wilson = binomtest(result["succeeded"], 200).proportion_ci(method="wilson")
    if seeds == "shared":
        assert result["high"] - result["low"] > 1.5 * (wilson.high - wilson.low)
    else:
        assert (result["low"], result["high"]) == pytest.approx(wilson)
    command = [Path(sys.executable).with_name("policyeval"), "report", "--by=checkpoint", "--json", project.results]
    (row,) = json.loads(subprocess.check_output(command))["rows"]
    assert (row["success"]["low"], row["success"]["high"]) == pytest.approx((result["low"], result["high"]))
    assert str(result["low"])[:8] in (project.path / "board.json").read_text()


def test_independent_seeds_on_one_bank_of_starts_are_refused(project):
    variants(project, 2, 'episodes=20, seeds="independent"')
    project.write(
        "conftest.py",
        """
        import numpy as np
        import toys
        toys.Counter.observe = lambda self: np.array([self.episode_seed % 20, self.t], float)
        """,
    )
    run = project.run("--policy=test_a:new")
    assert run.code == 2
    assert run.says("met the same starts", 'Remove seeds="independent"')
    assert not run.says("could not be written")


@pytest.mark.parametrize(
    ("keywords", "words"),
    [("seeds=[1, 2]", '"shared" or "independent"'), ('clip="no"', "True or False"), ("allow_infinite=1", "True or")],
)
def test_a_wrong_keyword_is_refused(project, keywords, words):
    variants(project, 2, keywords)
    run = project.run("--policy=noop")
    assert run.code == 2
    assert run.says(words)


def test_ranges_of_seeds_that_meet_are_refused():
    def plans(episodes):
        return [EvaluationPlan(f"t{k}", f"t{k}", episodes, 64, 0, (), {}, seeding="independent") for k in range(100)]

    refuse_overlapping_seeds(plans(100))
    with pytest.raises(PolicyEvalError, match="Rename one"):
        refuse_overlapping_seeds(plans(10_000_000))
