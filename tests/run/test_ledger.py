"""The ledger against scripted workers."""

import random
from collections import Counter
from dataclasses import replace

import pytest
from plans import PLAN, SIDES

from pytest_policyeval.run.coordination.ledger import Ledger
from pytest_policyeval.schema.batch import BatchSpec, episode_seed
from pytest_policyeval.schema.messages import Agree, Declare, Deliver, Fail, Need, NeedAgain, Rows, Run
from pytest_policyeval.schema.plan import CheckpointPlan, RunPlan


def opened():
    ledger = Ledger()
    ledger.handle("a", Declare(RunPlan((PLAN,))), None)
    return ledger


def ask(ledger, worker, message):
    answers = []
    ledger.handle(worker, message, answers.append)
    return answers


@pytest.mark.parametrize("seed", range(40))
def test_any_order_of_requests_runs_each_batch_once_and_answers_everyone(seed):
    rng, ledger, simulated = random.Random(seed), opened(), []
    specs = PLAN.batches()
    needs = {w: [tuple(rng.sample(specs, rng.randint(1, 5))) for _ in range(3)] + [()] for w in "abcd"}
    inbox = {worker: ask(ledger, worker, Need("task", needs[worker][0])) for worker in needs}
    while inbox:
        ready = [worker for worker in inbox if inbox[worker]]
        assert ready, "every worker is waiting"
        worker = rng.choice(ready)
        (answer,) = inbox.pop(worker)
        if isinstance(answer, Run):
            simulated.append(answer.batch)
            ledger.handle(worker, Deliver(answer.batch, repr(answer.batch).encode()), None)
        else:
            assert answer == Rows({spec: repr(spec).encode() for spec in needs[worker].pop(0)})
        if needs[worker]:
            inbox[worker] = ask(ledger, worker, Need("task", needs[worker][0]))
    assert Counter(simulated) == Counter(specs)
    assert len(specs) == 14


def test_ten_times_the_batches_take_ten_times_the_look_ups(monkeypatch):
    hashed, real_hash = [], BatchSpec.__hash__
    monkeypatch.setattr(BatchSpec, "__hash__", lambda batch: hashed.append(batch) or real_hash(batch))

    def look_ups(episodes):
        plan, ledger = replace(PLAN, episodes=episodes), Ledger()
        hashed.clear()
        ledger.handle("a", Declare(RunPlan((plan,))), None)
        (answer,) = ask(ledger, "a", Need("task", tuple(plan.batches())))
        while isinstance(answer, Run):
            ledger.handle("a", Deliver(answer.batch, b""), None)
            (answer,) = ask(ledger, "a", NeedAgain())
        assert len(answer.batches) == 2 * episodes // 8
        return len(hashed)

    assert 9 < look_ups(800) / look_ups(80) < 11


def test_a_worker_that_waits_for_a_lost_one_is_told():
    ledger, everything = opened(), tuple(PLAN.batches())
    for number in range(14):
        ask(ledger, f"runner {number}", Need("task", everything))
    waiting = ask(ledger, "late", Need("task", everything))
    assert waiting == []
    ledger.leave("runner 2")
    assert isinstance(waiting[0], Fail)
    assert "episodes 8 to 15" in waiting[0].reason


def test_workers_that_hashed_different_checkpoints_fail_the_run():
    ledger = opened()
    other = replace(PLAN, checkpoints={**SIDES, "policy": CheckpointPlan("new.pt", sha256="c")})
    ledger.handle("b", Declare(RunPlan((other,))), None)
    assert "disagree on the checkpoints" in ledger.error


def test_the_first_choice_of_a_runs_latest_checkpoint_stands():
    ledger = Ledger()
    assert (
        ask(ledger, "a", Agree("run:latest", "9.pt")) + ask(ledger, "b", Agree("run:latest", "10.pt")) == ["9.pt"] * 2
    )


def test_episode_seeds():
    assert [episode_seed(0, 7), episode_seed(3, 7), episode_seed(430, 0)] == [7, 30_000_007, 5_032_704]
