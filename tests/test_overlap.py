"""A suite's evaluations run the same seeds. Five that go alike on each show no more than one of them."""

from types import SimpleNamespace

import numpy as np
import pytest
from pytest_policyeval.stats.overlap import overlap

from pytest_policyeval import GateFailed
from pytest_policyeval.evaluation.gates import Suite
from pytest_policyeval.evaluation.pool import Pool
from pytest_policyeval.evaluation.results import Result
from pytest_policyeval.evaluation.summary import EvaluationSummary, SuiteSummary
from pytest_policyeval.records.plan import CheckpointPlan, EvaluationPlan
from pytest_policyeval.records.rows import Row

# Of 100 seeds, the policy fails 5 that the baseline solves, and solves 12 that the baseline fails.
FAILS = {"policy": range(95, 100), "baseline": range(83, 95)}


def members(shift, early_stop=False):
    """Each task fails on seeds that lie `shift` below those of the one before."""

    def row(task, role, seed):
        solved = (seed + task * shift) % 100 not in FAILS[role]
        metrics = {"progress": float(solved), "max_contact_force_n": 5.0 - 2 * solved}
        digest = f"{task} {role} {seed}"
        return Row(seed, seed, solved, "", 1, None, 0.0, None, "", digest, {}, (), (), (), 0, metrics, value=1.0)

    sides = {role: CheckpointPlan(role) for role in FAILS}
    return [
        EvaluationSummary(
            EvaluationPlan(str(task), "task", 100, 100, 0, (), sides, early_stop=early_stop),
            None,
            {role: Result([row(task, role, seed) for seed in range(100)], ()) for role in sides},
            (),
        )
        for task in range(5)
    ]


def suite(*arguments):
    made = members(*arguments)
    supply = SimpleNamespace(result=lambda plan, role: made[int(plan.name)].results[role])
    return Suite(Pool("suite", [each.plan for each in made], supply, is_suite=True), [])


@pytest.mark.parametrize("early_stop", [False, True])
@pytest.mark.parametrize(
    "gate",
    [
        lambda suite: suite.require_success(0.92, proven=True),
        lambda suite: suite.require_precision(0.92, proven=True),
        lambda suite: suite.require_metric("progress", at_least=0.92, proven=True),
        lambda suite: suite.require_metric("max_contact_force_n", at_most=3.16, proven=True),
        lambda suite: suite.require_better(),
        lambda suite: suite.require_better(metric="max_contact_force_n"),
        lambda suite: suite.require_not_worse(tolerance=0.002),
        lambda suite: suite.require_not_worse(tolerance=0.002, metric="progress"),
        lambda suite: suite.require_not_worse(tolerance=0.002, metric="max_contact_force_n"),
    ],
)
def test_what_five_unlike_tasks_show_five_alike_ones_do_not(gate, early_stop):
    gate(suite(20, early_stop))
    with pytest.raises(GateFailed, match=r" 5\.0 episodes count as one"):
        gate(suite(0, early_stop))


def test_alike_tasks_still_show_what_one_of_them_does():
    # The exact lower bound of 95 of 100 is 88.7%.
    suite(0).require_success(0.87, proven=True)
    suite(0).require_not_worse(tolerance=0.05)
    suite(0).require_not_worse()


def test_alike_tasks_are_compared_as_one_of_them_is():
    alike = suite(0)
    pooled, one = alike.compare(), alike.evaluations["0"].compare()
    assert (pooled.verdict, pooled.p_value, pooled.low, pooled.high) == (one.verdict, one.p_value, one.low, one.high)
    assert suite(20).compare().p_value < one.p_value


def test_the_report_says_so():
    kinds = [[notice.kind for notice in SuiteSummary("suite", members(shift), ()).notices] for shift in (0, 20)]
    assert kinds == [["alike evaluations"], []]


def test_the_overlap_is_kishs_design_effect():
    draws = np.random.default_rng(0).normal(size=(6, 20_000))
    # Five tasks with means of their own and a correlation of 1/2: 1 + (5 - 1) / 2.
    assert overlap(draws[0] + draws[1:] + np.arange(5)[:, None]) == pytest.approx(3, abs=0.05)
    assert overlap(draws) == overlap(np.full((5, 100), 0.1)) == overlap(np.full((5, 100), np.nan)) == 1
