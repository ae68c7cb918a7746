"""Hands out each shard once, and keeps what comes back."""

import pickle
import threading
from collections.abc import Callable, Iterable
from dataclasses import fields

from pytest_policyeval.schema.diagnostics import BatchDiagnostics
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.schema.messages import (
    Agree,
    Answer,
    Complete,
    Declare,
    Deliver,
    Describe,
    Fail,
    Keep,
    Kept,
    Message,
    Need,
    Progress,
    Reading,
    Rows,
    Run,
    Unclaimed,
)
from pytest_policyeval.schema.plan import EvaluationPlan, RunPlan, Shard
from pytest_policyeval.schema.setup import Setup

from .early_stop import EarlyStopState

Reply = Callable[[Answer], None]


def pack_rows(rows: Iterable[EpisodeResult]) -> bytes:
    """Rows travel and rest as one bytes value for each shard, at a fraction of their size as objects."""
    names = [field.name for field in fields(EpisodeResult)]
    # Most rows have the same checks, and pickle keeps what is shared.
    shared: dict[object, object] = {}

    def value(row: EpisodeResult, name: str) -> object:
        return shared.setdefault(tuple(row.checks.items()), row.checks) if name == "checks" else getattr(row, name)

    return pickle.dumps([tuple(value(row, name) for name in names) for row in rows])


def unpack_rows(packed: bytes) -> list[EpisodeResult]:
    return [EpisodeResult(*values) for values in pickle.loads(packed)]


class Ledger:
    """Never blocks: a worker that must wait is answered when another delivers or is lost.

    A worker waits only for a shard or a gate that another is running, and a gate waits only for shards. A worker that
    waits is running no shard, so no two wait on each other.
    """

    def __init__(self) -> None:
        self.plan: RunPlan | None = None
        self.setups: dict[str, Setup] = {}
        #: The first reason why the run cannot be trusted.
        self.error: str | None = None
        self._lock = threading.RLock()
        self._evaluations: dict[str, EvaluationPlan] = {}
        self._unclaimed: dict[str, dict[Shard, None]] = {}
        self._demands: dict[str, EarlyStopState] = {}
        self._workers: set[str] = set()
        self._running: dict[Shard, tuple[str, float]] = {}
        self._done: dict[Shard, bytes] = {}
        self._surveys: dict[Shard, BatchDiagnostics] = {}
        self._waiting: dict[str, tuple[Need | Complete, Reply]] = {}
        self._agreed: dict[str, str] = {}
        self._episodes_done = 0

    def handle(self, worker: str, message: Message, reply: Reply) -> None:
        with self._lock:
            self._workers.add(worker)
            match message:
                case Agree(key, proposal):
                    reply(self._agreed.setdefault(key, proposal))
                case Declare(plan):
                    self._declare(plan)
                case Describe(evaluation, setup):
                    if self.setups.setdefault(evaluation, setup) != setup:
                        self.fail(
                            f"workers built {evaluation} differently: {self.setups[evaluation]} and {setup}. "
                            "Seed whatever builds the model, and give every worker the same files."
                        )
                case Reading(evaluation, test, running):
                    if running and test is not None:
                        self._demands[evaluation].begin(test, worker)
                    else:
                        self._demands[evaluation].finish(test)
                    self._answer()
                case Keep(evaluation, episodes):
                    self._demands[evaluation].keep(episodes)
                    self._answer()
                case Kept(evaluation):
                    reply(self._demands[evaluation].kept if self.error is None else Fail(self.error))
                case Need() | Complete():
                    if isinstance(message, Need):
                        self._demands[message.evaluation].ask(message.shards)
                    self._waiting[worker] = (message, reply)
                    self._answer()
                case Unclaimed(evaluation):
                    reply(self.error is None and (self._next(evaluation) is not None or self._growing(evaluation)))
                case Progress(shard, fraction):
                    if shard in self._running:
                        self._running[shard] = (worker, fraction)
                case Deliver(shard, rows, survey):
                    if self._running.pop(shard, None) is not None:
                        self._done[shard] = rows
                        if survey is not None:
                            self._surveys[shard] = survey
                        self._episodes_done += self._size(shard)
                    self._answer()
                case Fail(reason):
                    self.fail(reason)

    def fail(self, reason: str) -> None:
        with self._lock:
            self.error = self.error or reason
            self._answer()

    def leave(self, worker: str) -> None:
        """A worker is gone. That is an error if it held a shard."""
        with self._lock:
            self._waiting.pop(worker, None)
            for demand in self._demands.values():
                for test in [test for test, holder in demand.reading.items() if holder == worker]:
                    self.fail(f"worker {worker} was lost while it ran {test}.")
            for shard, (holder, _) in self._running.items():
                if holder == worker:
                    numbers = self._evaluations[shard.evaluation].numbers(shard)
                    self.fail(
                        f"worker {worker} was lost while it simulated episodes {numbers[0]} to {numbers[-1]} of "
                        f"{shard.evaluation}. It crashed or was killed; if memory ran out, lower the batch or -n."
                    )

    def rows(self, plan: EvaluationPlan, role: str) -> list[EpisodeResult] | None:
        """One side's rows in episode order, or None if any is missing."""
        with self._lock:
            episodes = self._reported(plan)
            shards = [shard for shard in plan.shards(episodes) if shard.role == role]
            if not all(shard in self._done for shard in shards):
                return None
            return [row for shard in shards for row in unpack_rows(self._done[shard]) if row.number in episodes]

    def surveys(self, plan: EvaluationPlan) -> dict[str, list[BatchDiagnostics]]:
        """By role, in episode order."""
        shards = plan.shards(self._reported(plan))
        return {role: [self._surveys[each] for each in shards if each.role == role] for role in plan.checkpoints}

    def _reported(self, plan: EvaluationPlan) -> range:
        return range(self._demands[plan.name].kept or plan.episodes)

    def progress(self) -> tuple[float, int]:
        """Episodes simulated, counting parts of running shards, and episodes planned."""
        with self._lock:
            running = sum(self._size(shard) * fraction for shard, (_, fraction) in self._running.items())
            planned = sum(plan.episodes * len(plan.checkpoints) for plan in self._evaluations.values())
            return self._episodes_done + running, planned

    def _size(self, shard: Shard) -> int:
        return len(self._evaluations[shard.evaluation].numbers(shard))

    def _declare(self, plan: RunPlan) -> None:
        if self.plan is None:
            self.plan = plan
            self._evaluations = {evaluation.name: evaluation for evaluation in plan.evaluations}
            self._unclaimed = {name: dict.fromkeys(each.shards()) for name, each in self._evaluations.items()}
            self._demands = {
                name: EarlyStopState(each, plan.readers.get(name, ())) for name, each in self._evaluations.items()
            }
        elif plan != self.plan:
            pairs = zip(self.plan.evaluations, plan.evaluations, strict=False)
            first, second = next(((a, b) for a, b in pairs if a != b), (self.plan, plan))
            name = next(f.name for f in fields(first) if getattr(first, f.name) != getattr(second, f.name))
            self.fail(
                f"workers disagree on the {name}: {getattr(first, name)} and {getattr(second, name)}. "
                "A checkpoint changed while they started, or a policy is built with unseeded random weights."
            )

    def _answer(self) -> None:
        for worker, (need, reply) in list(self._waiting.items()):
            answer = self._answer_for(worker, need)
            if answer is not None:
                self._waiting.pop(worker, None)
                reply(answer)

    def _answer_for(self, worker: str, need: Need | Complete) -> Answer | None:
        if self.error is not None:
            return Fail(self.error)
        name = need.evaluation
        if isinstance(need, Complete):
            if self._growing(name) or any(shard.evaluation == name for shard in self._running):
                return None
            return self._demands[name].settled and self._next(name) is None
        missing = [shard for shard in need.shards if shard not in self._done]
        if need.shards and not missing:
            return Rows({shard: self._done[shard] for shard in need.shards})
        # While others run what this worker needs, it helps with the rest of the evaluation.
        shard = next((shard for shard in missing if shard in self._unclaimed[name]), None) or self._next(name)
        if shard is None:
            return None if missing or self._growing(name) else Rows({})
        del self._unclaimed[name][shard]
        self._running[shard] = (worker, 0.0)
        return Run(shard)

    def _next(self, evaluation: str) -> Shard | None:
        shard = next(iter(self._unclaimed[evaluation]), None)
        return shard if shard and self._demands[evaluation].allows(shard, len(self._workers)) else None

    def _growing(self, evaluation: str) -> bool:
        """Whether a gate that is running may still ask for more."""
        return bool(self._demands[evaluation].reading)
