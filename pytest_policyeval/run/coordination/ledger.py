"""The ledger hands out each batch once, and keeps what comes back."""

import threading
from collections.abc import Container, Iterable
from dataclasses import dataclass, field, fields
from typing import NamedTuple

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.run.connection import Reply, unpack_rows
from pytest_policyeval.schema.batch import BatchSpec
from pytest_policyeval.schema.conditions.sweep import EnvelopeRate, SweepPlan
from pytest_policyeval.schema.diagnostics import BatchDiagnostics
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.schema.messages import (
    Agree,
    Answer,
    Complete,
    Declare,
    DeclareChoice,
    Deliver,
    Describe,
    Fail,
    Keep,
    Kept,
    Message,
    Need,
    NeedAgain,
    NeedStart,
    NeedWork,
    Progress,
    Reading,
    Rows,
    Run,
    Searching,
    Start,
    Swept,
    TestsDone,
    Unclaimed,
)
from pytest_policyeval.schema.plan import EvaluationPlan, RunPlan
from pytest_policyeval.schema.setup import Notice, Setup

from .early_stop import EarlyStopState
from .stored_baselines import StoredBaselines


class _Claim(NamedTuple):
    worker: str
    fraction_done: float


class _OpenNeed:
    """A `Need` that has no rows yet. No batch returns to a queue or ceases to be done, so each is passed once."""

    def __init__(self, need: Need) -> None:
        self.evaluation = need.evaluation
        self.batches = need.batches
        self._maybe_unclaimed = iter(need.batches)
        self._maybe_missing = list(need.batches)

    def take_unclaimed(self, queue: Container[BatchSpec]) -> BatchSpec | None:
        return next((batch for batch in self._maybe_unclaimed if batch in queue), None)

    def lacks_any(self, done: Container[BatchSpec]) -> bool:
        while self._maybe_missing and self._maybe_missing[-1] in done:
            self._maybe_missing.pop()
        return bool(self._maybe_missing)


class _Question(NamedTuple):
    message: _OpenNeed | Complete | NeedWork
    reply: Reply


@dataclass
class _Queue:
    """One evaluation's unclaimed batches. The dicts are ordered sets."""

    plan: EvaluationPlan
    early_stop: EarlyStopState
    planned: dict[BatchSpec, None]
    # Those beyond the plan. Stopping early does not hold them back.
    submitted: dict[BatchSpec, None] = field(default_factory=dict)
    # Each sweep, with the rates that gates asked of it.
    sweeps: dict[SweepPlan, set[EnvelopeRate]] = field(default_factory=dict)
    # Each worker that is running a search, with what is left of its budget.
    searching: dict[str, int] = field(default_factory=dict)

    def __contains__(self, batch: object) -> bool:
        return batch in self.planned or batch in self.submitted

    def remove(self, batch: BatchSpec) -> None:
        self.planned.pop(batch, None)
        self.submitted.pop(batch, None)

    def next_batch(self, workers: int) -> BatchSpec | None:
        if self.submitted:
            return next(iter(self.submitted))
        return self.next_planned(workers)

    def next_planned(self, workers: int) -> BatchSpec | None:
        batch = next(iter(self.planned), None)
        if batch is not None and self.early_stop.allows(batch, workers):
            return batch
        return None

    @property
    def may_grow(self) -> bool:
        """Whether a gate that is running may still ask for more."""
        return bool(self.early_stop.running or self.searching)


class Ledger:
    """Answers workers' messages. It never blocks: a worker that must wait is answered when another delivers or is lost.

    A worker waits only for a batch, a gate or the tests that another is running, and those wait only for batches. A
    worker that waits is running no batch, so no two wait on each other.
    """

    def __init__(self, stored: StoredBaselines | None = None) -> None:
        self.stored = stored or StoredBaselines(lambda report: None)
        self.plan: RunPlan | None = None
        self.setups: dict[str, Setup] = {}
        #: The first reason why the run cannot be trusted.
        self.error: str | None = None
        self._lock = threading.RLock()
        self._queues: dict[str, _Queue] = {}
        self._workers: set[str] = set()
        # Those that may still run a test.
        self._testing: set[str] = set()
        self._running: dict[BatchSpec, _Claim] = {}
        self._done: dict[BatchSpec, Deliver] = {}
        self._waiting: dict[str, _Question] = {}
        # Each worker's latest.
        self._needs: dict[str, _OpenNeed] = {}
        self._agreed: dict[str, str] = {}
        self._episodes_done = 0
        self._episodes_wanted = 0

    def handle(self, worker: str, message: Message, reply: Reply) -> None:
        with self._lock:
            self._workers.add(worker)
            match message:
                case Agree(key, proposal):
                    reply(self._agreed.setdefault(key, proposal))
                case Kept(evaluation):
                    reply(self._kept(evaluation))
                case Unclaimed(evaluation):
                    reply(self._has_work(evaluation))
                case NeedStart(batch, row):
                    reply(Start(self.start_of(batch, row)))
                case Progress(batch, fraction):
                    if batch in self._running:
                        self._running[batch] = _Claim(worker, fraction)
                case _:
                    try:
                        self._change_state(worker, message, reply)
                    except PolicyEvalError as error:
                        self.fail(str(error))
                        # The worker may have asked nothing, and would go on to simulate.
                        reply(Fail(str(error)))
                    self._answer_waiting()

    def _change_state(self, worker: str, message: Message, reply: Reply) -> None:
        match message:
            case Declare(plan):
                self._testing.add(worker)
                self._declare(plan)
            case DeclareChoice(plans):
                for each in plans:
                    self._queues.setdefault(each.name, _Queue(each, EarlyStopState(each, ()), {}))
            case TestsDone():
                self._testing.discard(worker)
            case Searching(evaluation, 0):
                self._queues[evaluation].searching.pop(worker, None)
            case Searching(evaluation, left):
                self._queues[evaluation].searching[worker] = left
            case Describe(evaluation, setup):
                self._describe(evaluation, setup)
            case Reading(evaluation, test, running):
                if running and test is not None:
                    self._queues[evaluation].early_stop.begin(test, worker)
                else:
                    self._queues[evaluation].early_stop.finish(test)
            case Keep(evaluation, episodes):
                self._queues[evaluation].early_stop.keep(episodes)
            case Swept():
                self._add_sweep(message)
            case Need(_, batches):
                self._needs[worker] = _OpenNeed(message)
                self._waiting[worker] = _Question(self._needs[worker], reply)
                self._submit(batches)
            case NeedAgain():
                self._waiting[worker] = _Question(self._needs[worker], reply)
            case Complete() | NeedWork():
                self._waiting[worker] = _Question(message, reply)
            case Deliver():
                self._deliver(message)
            case Fail(reason):
                self.fail(reason)

    def fail(self, reason: str) -> None:
        with self._lock:
            self.error = self.error or reason
            self._answer_waiting()

    def leave(self, worker: str) -> None:
        """Note that a worker is gone. That is an error if others may be waiting for it."""
        with self._lock:
            self._waiting.pop(worker, None)
            self._testing.discard(worker)
            for name, queue in self._queues.items():
                if worker in queue.searching:
                    self.fail(f"worker {worker} was lost while it searched {name}.")
                for gate, holder in queue.early_stop.running.items():
                    if holder == worker:
                        self.fail(f"worker {worker} was lost while it ran {gate}.")
            for batch, claim in self._running.items():
                if claim.worker == worker:
                    self.fail(
                        f"worker {worker} was lost while it simulated {batch.label}. It crashed or was killed; "
                        "if memory ran out, lower the batch or -n."
                    )
            self._answer_waiting()

    def rows(self, plan: EvaluationPlan, role: str) -> list[EpisodeResult] | None:
        """Return one side's reported episodes in order, or None if any is missing."""
        with self._lock:
            episodes = self._reported(plan)
            rows = []
            for batch in plan.batches(episodes, role):
                if batch not in self._done:
                    return None
                rows += [row for row in unpack_rows(self._done[batch].rows) if row.number in episodes]
            return rows

    def notices_of(self, batches: Iterable[BatchSpec]) -> list[Notice]:
        """Return what was noticed as some finished batches ran."""
        with self._lock:
            found = [self._done[batch].diagnostics for batch in batches]
        return [notice for diagnostics in found if diagnostics is not None for notice in diagnostics.notices]

    def finished_sweeps(self, plan: EvaluationPlan) -> dict[SweepPlan, set[EnvelopeRate]]:
        """Return the evaluation's sweeps that have all their episodes, each with the rates that gates asked of it."""
        with self._lock:
            sweeps = self._queues[plan.name].sweeps.items()
            return {sweep: rates for sweep, rates in sweeps if self._done.keys() >= set(plan.swept_batches(sweep))}

    def rows_of(self, batches: Iterable[BatchSpec]) -> list[EpisodeResult]:
        """Return the episodes of batches that are done."""
        return [row for batch in batches for row in unpack_rows(self._done[batch].rows)]

    def start_of(self, batch: BatchSpec, row: int) -> dict[str, float]:
        """Return the starting values of an episode in a batch that is done."""
        diagnostics = self._done[batch].diagnostics
        if diagnostics is None:
            return {}
        return diagnostics.start_of(row)

    def diagnostics(self, plan: EvaluationPlan) -> dict[str, list[BatchDiagnostics]]:
        """Return the diagnostics of the reported batches, by role and in order."""
        by_role: dict[str, list[BatchDiagnostics]] = {role: [] for role in plan.checkpoints if not plan.is_stored(role)}
        for batch in plan.batches(self._reported(plan)):
            if (diagnostics := self._done[batch].diagnostics) is not None:
                by_role[batch.role].append(diagnostics)
        return by_role

    def is_complete(self, evaluation: str) -> bool:
        with self._lock:
            return self._is_complete(evaluation) is True

    def progress(self) -> tuple[float, int]:
        """Return the episodes that are simulated, with parts of running batches, and those that are wanted."""
        with self._lock:
            running = sum(batch.counted * claim.fraction_done for batch, claim in self._running.items())
            searching = sum(sum(queue.searching.values()) for queue in self._queues.values())
            return self._episodes_done + running, self._episodes_wanted + searching

    def _reported(self, plan: EvaluationPlan) -> range:
        return range(self._queues[plan.name].early_stop.kept or plan.episodes)

    def _kept(self, evaluation: str) -> Answer:
        if self.error is not None:
            return Fail(self.error)
        return self._queues[evaluation].early_stop.kept

    def _has_work(self, evaluation: str) -> bool:
        if self.error is not None:
            return False
        queue = self._queues[evaluation]
        return queue.next_batch(len(self._workers)) is not None or queue.may_grow

    def _declare(self, plan: RunPlan) -> None:
        if self.plan is not None:
            if plan != self.plan:
                self.fail(_disagreement(self.plan, plan))
            return
        self.plan = plan
        for evaluation in plan.evaluations:
            early_stop = EarlyStopState(evaluation, plan.readers.get(evaluation.name, ()))
            planned = [batch for batch in evaluation.batches() if not evaluation.is_stored(batch.role)]
            self._queues[evaluation.name] = _Queue(evaluation, early_stop, dict.fromkeys(planned))
            self._episodes_wanted += sum(batch.counted for batch in planned)
        self.stored.open(plan.evaluations)
        for evaluation in plan.evaluations:
            for sweep in evaluation.sweeps:
                self._add_sweep(Swept(evaluation.name, sweep))

    def _add_sweep(self, message: Swept) -> None:
        queue = self._queues[message.evaluation]
        if message.sweep not in queue.sweeps:
            queue.sweeps[message.sweep] = set()
            self._submit(queue.plan.swept_batches(message.sweep))
        if message.rate is not None:
            queue.sweeps[message.sweep].add(message.rate)

    def _describe(self, evaluation: str, setup: Setup) -> None:
        first = self.setups.setdefault(evaluation, setup)
        if first != setup:
            self.fail(
                f"workers built {evaluation} differently: {first} and {setup}. "
                "Seed whatever builds the model, and give every worker the same files."
            )
        self.stored.check(evaluation, setup)

    def _submit(self, batches: Iterable[BatchSpec]) -> None:
        for batch in batches:
            queue = self._queues[batch.evaluation]
            if queue.plan.is_stored(batch.role):
                self._want_stored(queue.plan, batch)
            elif queue.plan.contains(batch):
                queue.early_stop.note_asked(batch)
            elif not (batch in queue or batch in self._running or batch in self._done):
                queue.submitted[batch] = None
                self._episodes_wanted += batch.counted

    def _want_stored(self, plan: EvaluationPlan, batch: BatchSpec) -> None:
        """Have a stored baseline's batch filled in, as soon as the policy's run of it shows that they are paired."""
        if batch in self._done:
            return
        own = self.stored.want(plan, batch)
        if own in self._done:
            self._fill_in_stored(self._done[own])
        else:
            self._submit([own])

    def _fill_in_stored(self, delivery: Deliver) -> None:
        if counterpart := self.stored.counterpart(delivery):
            self._done[counterpart.batch] = counterpart

    def _deliver(self, delivery: Deliver) -> None:
        """Keep a batch's first results. It may be unclaimed, since ranks share batches out by themselves."""
        batch = delivery.batch
        if batch in self._done:
            return
        self._running.pop(batch, None)
        self._queues[batch.evaluation].remove(batch)
        self._done[batch] = delivery
        self._episodes_done += batch.counted
        self._fill_in_stored(delivery)

    def _answer_waiting(self) -> None:
        for worker, question in list(self._waiting.items()):
            answer = self._answer(worker, question.message)
            if answer is not None:
                self._waiting.pop(worker, None)
                question.reply(answer)

    def _answer(self, worker: str, message: _OpenNeed | Complete | NeedWork) -> Answer | None:
        """Return None if the worker must go on waiting."""
        if self.error is not None:
            return Fail(self.error)
        if isinstance(message, Complete):
            return self._is_complete(message.evaluation)
        if isinstance(message, NeedWork):
            return self._evaluation_with_work(message.evaluations)
        return self._answer_need(worker, message)

    def _evaluation_with_work(self, evaluations: Iterable[str]) -> str | bool | None:
        for name in evaluations:
            if self._has_work(name):
                return name
        if self._testing:
            return None
        return False

    def _is_complete(self, evaluation: str) -> bool | None:
        queue = self._queues[evaluation]
        if queue.may_grow or any(batch.evaluation == evaluation for batch in self._running):
            return None
        return queue.early_stop.settled and queue.next_planned(len(self._workers)) is None

    def _answer_need(self, worker: str, need: _OpenNeed) -> Answer | None:
        queue = self._queues[need.evaluation]
        missing = need.lacks_any(self._done)
        if need.batches and not missing:
            return Rows({batch: self._done[batch].rows for batch in need.batches})
        own = need.take_unclaimed(queue)
        # While others run what this worker needs, it helps with the rest of the evaluation.
        batch = own or queue.next_batch(len(self._workers))
        if batch is not None:
            queue.remove(batch)
            self._running[batch] = _Claim(worker, 0.0)
            return Run(batch)
        if missing or queue.may_grow:
            return None
        return Rows({})


def _disagreement(first_plan: RunPlan, second_plan: RunPlan) -> str:
    """Name the first field in which two plans differ."""
    pairs = zip(first_plan.evaluations, second_plan.evaluations, strict=False)
    first, second = next((pair for pair in pairs if pair[0] != pair[1]), (first_plan, second_plan))
    name = next(each.name for each in fields(first) if getattr(first, each.name) != getattr(second, each.name))
    return (
        f"workers disagree on the {name}: {getattr(first, name)} and {getattr(second, name)}. "
        "A checkpoint changed while they started, or a policy is built with unseeded random weights."
    )
