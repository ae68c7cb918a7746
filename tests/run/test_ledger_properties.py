"""The ledger under any order of messages and deaths. The workers speak as plugin/items.py and worker.py do."""

from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st
from plans import PLAN, SIDES
from summaries import row

from pytest_policyeval.run.connection import pack_rows, unpack_rows
from pytest_policyeval.run.coordination.ledger import Ledger
from pytest_policyeval.schema.messages import (
    Complete,
    Declare,
    Deliver,
    Fail,
    Keep,
    Kept,
    Need,
    NeedAgain,
    Progress,
    Reading,
    Run,
    Unclaimed,
)
from pytest_policyeval.schema.plan import RunPlan

ANSWERED = (Need, NeedAgain, Kept, Unclaimed, Complete)


def rows_of(plan, role, numbers):
    return [row(number, number % 3 > 0, digest=f"{plan.name} {role}") for number in numbers]


class Worker:
    """`script` yields messages, and is sent their answers. `holds` is what the others would wait for in vain."""

    def __init__(self, run, items, simulated):
        self.simulated, self.holds, self.inbox = simulated, set(), [None]
        self.script = self._work(run, items)

    def _work(self, run, items):
        yield Declare(run)
        for kind, plan, *details in items:
            yield from getattr(self, kind)(plan, *details)
        for plan in run.evaluations:
            if (yield Unclaimed(plan.name)):
                yield from self._pull(plan, None)
        for plan in run.evaluations:
            yield Complete(plan.name)

    def gate(self, plan, test, needed):
        if not plan.early_stop:
            yield from self._pull(plan, range(plan.episodes))
            return
        self.holds.add(test)
        yield Reading(plan.name, test, running=True)
        for start in range(0, needed, plan.batch):
            yield from self._pull(plan, range(start, start + 1))
        if needed:
            yield Keep(plan.name, needed)
        self.holds.remove(test)
        yield Reading(plan.name, test, running=False)

    def rule(self, plan, number):
        if plan.early_stop and (yield Kept(plan.name)) <= number:
            yield from self._pull(plan, None)
            if (yield Kept(plan.name)) <= number:
                return
        yield from self._pull(plan, range(number, number + 1))

    def _pull(self, plan, episodes):
        specs = tuple(plan.batches(episodes)) if episodes else ()
        answer = yield Need(plan.name, specs)
        while isinstance(answer, Run):
            spec = answer.batch
            self.simulated.append(spec)
            yield Progress(spec, 0.5)
            self.holds.remove(spec)
            yield Deliver(spec, pack_rows(rows_of(plan, spec.role, spec.numbers)))
            answer = yield NeedAgain()
        assert {spec: unpack_rows(packed) for spec, packed in answer.batches.items()} == {
            spec: rows_of(plan, spec.role, spec.numbers) for spec in specs
        }

    def receive(self, answer):
        assert not self.inbox, "answered twice"
        self.holds |= {answer.batch} if isinstance(answer, Run) else set()
        self.inbox.append(answer)


@st.composite
def work(draw):
    """A run's plan and its items. A gate needs some of the first episodes; none if it skips."""
    early_stop, plans, items = draw(st.booleans()), [], []
    for name in "ab"[: draw(st.integers(1, 2))]:
        sides = dict(list(SIDES.items())[: draw(st.integers(1, 2))])
        episodes, batch = draw(st.integers(1, 20)), draw(st.integers(1, 6))
        plans.append(
            plan := replace(PLAN, name=name, episodes=episodes, batch=batch, checkpoints=sides, early_stop=early_stop)
        )
        needs = draw(st.lists(st.integers(0, episodes), max_size=3))
        items += [("gate", plan, f"{name} {index}", needed) for index, needed in enumerate(needs)]
        items += [("rule", plan, number) for number in draw(st.lists(st.integers(0, episodes - 1), max_size=3))]
    readers = {plan.name: frozenset(item[2] for item in items if item[:2] == ("gate", plan)) for plan in plans}
    return RunPlan(tuple(plans), readers=readers if early_stop else {}), items


@settings(derandomize=True, database=None, deadline=None, max_examples=500)
@given(work(), st.integers(1, 4), st.sampled_from([0, 0, 0.01, 0.05]), st.randoms(use_true_random=True))
def test_any_order_ends_with_the_same_rows_or_with_an_error(work, count, deadliness, rng):
    (run, items), ledger, simulated = work, Ledger(), []
    shares = {str(number): [] for number in range(count)}
    for item in rng.sample(items, len(items)):
        shares[rng.choice(list(shares))].append(item)
    workers = {name: Worker(run, share, simulated) for name, share in shares.items()}
    # Some workers are much slower than others.
    speeds = {name: rng.choice([1, 1, 30]) for name in workers}
    died = lost_work = False
    while workers:
        ready = [name for name, worker in workers.items() if worker.inbox]
        assert ready, "every worker is waiting"
        if rng.random() < deadliness:
            name = rng.choice(list(workers))
            died, lost_work = True, bool(workers.pop(name).holds) or lost_work
            ledger.leave(name)
            continue
        (name,) = rng.choices(ready, [speeds[name] for name in ready])
        worker = workers[name]
        try:
            message = None if isinstance(answer := worker.inbox.pop(), Fail) else worker.script.send(answer)
        except StopIteration:
            message = None
        if message is None:
            ledger.leave(name)
            del workers[name]
            continue
        ledger.handle(name, message, worker.receive)
        if not isinstance(message, ANSWERED):
            worker.receive(None)
    assert len(simulated) == len(set(simulated))
    assert (ledger.error is not None) == lost_work
    for plan in run.evaluations:
        needed = max((item[3] for item in items if item[:2] == ("gate", plan)), default=0)
        expected = needed if needed and plan.early_stop else plan.episodes
        for role in plan.checkpoints:
            rows = ledger.rows(plan, role) if ledger.plan else None
            # The items of a dead worker never ran. What there is must still be the first episodes, each once.
            assert (rows or []) == rows_of(plan, role, range(len(rows or []) if died else expected))
