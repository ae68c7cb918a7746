"""Batches can be submitted at any time, and each equal one is simulated once, however the run is spread."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from plans import PLAN
from toys import Slider, Solves

from pytest_policyeval import Checkpoint, PolicyEvalError, evaluate
from pytest_policyeval.schema.batch import Chosen, Seeded
from pytest_policyeval.schema.plan import CheckpointPlan

SEARCH = """
import json, os
import pytest
from toys import Slider, solves_70
from pytest_policyeval import evaluate
from pytest_policyeval.schema.batch import Chosen

def moves(episode):
    episode.check("forward", episode.final["v"] > 0)

def bisect(evaluation):
    "Three rounds, each between the last success and the first failure of the one before."
    source, (plan,) = evaluation._pool.source, evaluation._pool.plans
    low, high, seen = 1000, 1128, []
    for _ in range(3):
        seeds = tuple(range(low, high, max(1, (high - low) // 8)))
        batches = plan.batches_of("policy", Chosen(seeds))
        rows = [row for pending in source.submit(batches + batches) for row in pending.result()]
        seen += [[row.seed, row.success, row.digest] for row in rows]
        low = max(row.seed for row in rows if row.success)
        high = min([high, *(row.seed for row in rows if not row.success)])
    with open(os.environ["FOUND"], "w") as file:
        json.dump([low, high, seen], file)
"""
UNDER_PYTEST = """
pytestmark = pytest.mark.policyeval(task=Slider(), policy="toys:solves_70", episodes=8, batch=4)

@pytest.mark.success_rule
def test_moves(episode):
    moves(episode)

def test_bisect(evaluation):
    bisect(evaluation)
"""
THROUGH_EVALUATE = """
def test_bisect():
    evaluate(solves_70, Slider(), rules=moves, episodes=8, batch=4, gates=[bisect], spot_check=False)
"""


def test_rounds_that_follow_from_results_go_alike_serially_on_workers_on_ray_and_in_evaluate(project, tmp_path):
    ways = {
        "serial": (UNDER_PYTEST, []),
        "workers": (UNDER_PYTEST, ["-n2"]),
        "ray": (UNDER_PYTEST, ["--policy-ray=local"]),
        "evaluate": (THROUGH_EVALUATE, []),
    }
    found = {}
    for way, (tests, flags) in ways.items():
        project.write("test_a.py", SEARCH, tests)
        log, result = tmp_path / f"{way}.log", tmp_path / f"{way}.json"
        assert project.run(*flags, BATCH_LOG=str(log), FOUND=str(result)).code == 0
        found[way] = json.loads(result.read_text())
        first_seeds = Counter(int(line.split()[1]) for line in log.read_text().splitlines())
        # The plan's two batches, two in each of the first two rounds, and one in the last.
        assert first_seeds == Counter([0, 4, 1000, 1064, 1064, 1072, 1068]), way
    # The policy succeeds where the seed's last three digits are below 70.
    assert found["serial"][:2] == [1069, 1070]
    assert all(each == found["serial"] for each in found.values())


def moves(episode):
    episode.check("forward", episode.final["v"] > 0)


def test_policies_that_differ_only_in_an_argument_are_not_taken_for_one():
    evaluation = evaluate(Solves(70), Slider(), compare=Solves(100), rules=moves)
    assert (evaluation.success.count, evaluation.baseline.success.count) == (70, 100)


def test_one_file_with_two_load_functions_is_not_taken_for_one(tmp_path):
    (tmp_path / "count.txt").write_text("70")
    exact = Checkpoint(tmp_path / "count.txt", load=lambda file: Solves(int(file.path.read_text())))
    generous = Checkpoint(tmp_path / "count.txt", load=lambda file: Solves(int(file.path.read_text()) + 10))
    evaluation = evaluate(exact, Slider(), compare=generous, rules=moves)
    assert (evaluation.success.count, evaluation.baseline.success.count) == (70, 80)


@pytest.mark.parametrize("option", [{"weights": "ema"}, {"chunk": 2}, {"load": "a:b"}, {"sha256": "b"}])
def test_each_option_is_part_of_a_batchs_identity(option):
    plain = CheckpointPlan("new.pt", sha256="a")
    first, second = (replace(PLAN, checkpoints={"policy": each}) for each in (plain, replace(plain, **option)))
    assert first.batch_spec("policy", 0) != second.batch_spec("policy", 0)


def test_a_batch_has_one_identity_whatever_its_role_and_however_its_seeds_were_given():
    planned = PLAN.batch_spec("policy", 0)
    (chosen,) = PLAN.batches_of("policy", Chosen(tuple(np.arange(8))))
    assert len({planned, chosen, replace(planned, role="champion")}) == 1
    assert planned.settings_digest() == chosen.settings_digest()


@pytest.mark.parametrize(
    "change", [{"seeds": range(1, 9)}, {"counted": 7}, {"number": 1}, {"clip": False}, {"allow_infinite": True}]
)
def test_every_setting_reaches_the_ledger_and_the_cache(change):
    planned = PLAN.batch_spec("policy", 0)
    changed = replace(planned, **change)
    assert changed != planned
    assert changed.settings_digest() != planned.settings_digest()


def test_only_a_sample_has_an_interval_and_the_report_keeps_to_the_plan():
    results = {}

    def explore(evaluation):
        source, (plan,) = evaluation._pool.source, evaluation._pool.plans
        results["sample"] = source.run(plan, "policy", Seeded(seed=1, count=100)).success
        results["chosen"] = source.run(plan, "policy", Chosen((5, 71, 72))).success
        with pytest.raises(PolicyEvalError, match="another task, policy or width"):
            source.submit([replace(plan.batch_spec("policy", 0), seeds=[1, 2], counted=2)])

    evaluation = evaluate(Solves(70), Slider(), rules=moves, episodes=10, gates=[explore])
    assert (results["sample"].count, results["chosen"].count, evaluation.success.n) == (70, 1, 10)
    assert results["sample"].low < 0.7 < results["sample"].high
    assert np.isnan(results["chosen"].low)
