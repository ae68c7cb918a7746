"""Batches are taken for one exactly when nothing in them differs that could change a result."""

from dataclasses import replace

import numpy as np
import pytest
from plans import PLAN
from toys import Slider, Solves

from pytest_policyeval import Checkpoint, evaluate
from pytest_policyeval.schema.batch import BatchSeeds
from pytest_policyeval.schema.plan import CheckpointPlan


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
    chosen = PLAN.batch_of("policy", 0, BatchSeeds(tuple(np.arange(8)), counted=8), {})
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
