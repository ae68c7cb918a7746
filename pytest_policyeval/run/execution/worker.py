"""A worker asks the coordinator for results, and simulates the batches that it is handed in return."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple, Protocol

from pytest_policyeval.base.errors import PolicyEvalError, explain
from pytest_policyeval.base.memory import release_memory
from pytest_policyeval.run.connection import Connection, RunStopped, pack_rows, unpack_rows
from pytest_policyeval.schema.batch import BatchSpec
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.schema.messages import (
    Answer,
    Complete,
    Deliver,
    Describe,
    Fail,
    Message,
    Need,
    NeedAgain,
    NeedRecordingJob,
    NeedWork,
    Progress,
    Rows,
    Run,
    Unclaimed,
)
from pytest_policyeval.schema.plan import POLICY, EvaluationPlan
from pytest_policyeval.schema.recordings import RecordEpisodes, RecordingJob, RecordingResult

from .timeout import Timeout

# These import torch, which a worker that simulates nothing must not pay for.
if TYPE_CHECKING:
    from pytest_policyeval.gates.pool import Verdict
    from pytest_policyeval.rollout.episode import Episode
    from pytest_policyeval.rollout.job import Job
    from pytest_policyeval.rollout.runner import Runner

_PROGRESS_SECONDS = 0.1

# Each has a child process, and keeps its episodes in memory.
_MOST_JOBS_RENDERING = 2


class EvaluationContext(Protocol):
    """One evaluation, as pytest or `evaluate()` provides it."""

    @property
    def plan(self) -> EvaluationPlan: ...

    def prepare(self) -> Mapping[str, object]:
        """Set up what the job is made from, such as fixtures. A runner is kept while these are the same objects."""

    def job(self) -> Job:
        """Return the live task, rules and policies."""

    def confirm(self, *, judges: bool) -> None:
        """Raise an error if they have changed, or if the rules are to judge and what they read is not set up."""

    def running(self) -> AbstractContextManager[object]:
        """Wrap any code of the task, the rules or the policies."""


class Dispatcher(Protocol):
    """Has batches and recording jobs done elsewhere, as on Ray."""

    def ask(self, request: Need | NeedRecordingJob) -> Answer:
        """Return the coordinator's last answer, once the work that it handed out is done or under way."""

    def close(self) -> None: ...


class _RunnerSettings(NamedTuple):
    """What a runner is built for. A pinned case and a candidate have their own, and the rest their evaluation's."""

    batch: int
    actions: str
    engine: str
    candidate: int | None = None

    @classmethod
    def of(cls, plan: EvaluationPlan, batch: BatchSpec | None = None) -> _RunnerSettings:
        if batch is None:
            return cls(plan.batch, plan.actions, plan.engine)
        return cls(batch.width, batch.actions, batch.task.engine, batch.candidate)

    def applied_to(self, job: Job) -> Job:
        plan = replace(job.plan, batch=self.batch, actions=self.actions, engine=self.engine, spot_check=False)
        job = replace(job, plan=plan, settings=replace(job.settings, sampled=self.actions == "sampled"))
        if self.candidate is None:
            return job
        source = job.candidates[self.candidate]
        return replace(
            job, plan=replace(plan, checkpoints={POLICY: source.plan}), sources={**job.sources, POLICY: source}
        )


class _OpenRunner(NamedTuple):
    context: EvaluationContext
    made_from: Mapping[str, object]
    runner: Runner
    settings: _RunnerSettings


class Worker:
    """Does one process's share of a run. With `traces`, it also sends each planned episode's trace files."""

    def __init__(
        self, connection: Connection, timeout: Timeout, *, traces: bool, dispatcher: Dispatcher | None = None
    ) -> None:
        self.connection = connection
        self._timeout = timeout
        self._traces = traces
        self._dispatcher = dispatcher
        self._rows: dict[BatchSpec, list[EpisodeResult]] = {}
        # One at a time, because each holds a batch of simulations and two policies.
        self._open: _OpenRunner | None = None

    def rows(self, context: EvaluationContext, batches: Sequence[BatchSpec], role: str) -> list[EpisodeResult]:
        """Wait for all of `batches`, and return the episodes of one side's."""
        by_batch = self.rows_by_batch(context, batches)
        return [row for batch in batches if batch.role == role for row in by_batch[batch]]

    def rows_by_batch(
        self, context: EvaluationContext, batches: Sequence[BatchSpec]
    ) -> dict[BatchSpec, list[EpisodeResult]]:
        """Wait for all of `batches`, and return the episodes of each."""
        missing = tuple(batch for batch in batches if batch not in self._rows)
        if missing:
            self._fetch(context, missing)
        return {batch: self._rows[batch] for batch in batches}

    def forget_rows(self) -> None:
        self._rows.clear()

    def has_unclaimed(self, plan: EvaluationPlan) -> bool:
        return self.connection.call(Unclaimed(plan.name)) is True

    def wait_for_work(self, evaluations: Iterable[str]) -> str | None:
        """Return one of these evaluations as soon as it has work, or None once no worker's tests can add any."""
        answer = self.connection.call(NeedWork(tuple(evaluations)))
        if isinstance(answer, str):
            return answer
        return None

    def run_unclaimed(self, context: EvaluationContext) -> None:
        """Simulate the evaluation's batches until none is unclaimed."""
        self._fetch(context, ())

    def _fetch(self, context: EvaluationContext, batches: tuple[BatchSpec, ...]) -> None:
        # A fixture that skips or breaks must do so before a batch is claimed.
        context.prepare()
        answer = self._ask(Need(context.plan.name, batches))
        while isinstance(answer, Run):
            self.simulate(context, answer.batch)
            with self.reporting_errors():
                answer = self.connection.call(NeedAgain())
        if isinstance(answer, Fail):
            raise RunStopped(answer.reason)
        if not isinstance(answer, Rows):
            raise RunStopped(self.connection.stopped)
        for batch, packed in answer.batches.items():
            self._rows[batch] = unpack_rows(packed)

    def _ask(self, request: Need | NeedRecordingJob) -> Answer:
        with self.reporting_errors():
            if self._dispatcher is None:
                return self.connection.call(request)
            return self._dispatcher.ask(request)

    def confirm(self, context: EvaluationContext, *, judges: bool = False) -> None:
        """Stop the run if what the episodes depend on has changed."""
        context.prepare()
        with self.reporting_errors():
            context.confirm(judges=judges)

    def simulate(self, context: EvaluationContext, batch: BatchSpec) -> None:
        """Run one batch, and deliver it."""
        for message in self._run_batch(context, batch):
            self.connection.send(message)

    def _run_batch(self, context: EvaluationContext, batch: BatchSpec) -> list[Message]:
        self.confirm(context, judges=True)
        runner = self._runner(context, batch)
        messages: list[Message] = []

        def keep_traces(episodes: list[Episode], rows: list[EpisodeResult]) -> None:
            from pytest_policyeval.recording.traces import traces_of

            messages.append(traces_of(batch, episodes, rows, runner.setup.task.dt))

        on_judged = None
        if self._traces and context.plan.contains(batch):
            on_judged = keep_traces
        with self._timed(f"the batch of {batch.label}"), context.running():
            rows, diagnostics = runner.run(batch, self._heartbeat(batch), on_judged)
            return [*messages, Deliver(batch, pack_rows(rows), diagnostics)]

    def replay(self, context: EvaluationContext, number: int) -> Episode:
        """Run the batch of one of the policy's episodes again, and return that episode unjudged."""
        plan = context.plan
        batch_number, row = divmod(number, plan.batch)
        runner = self._runner(context)
        with self._timed(f"the batch of episode {number} of {plan.name}"), context.running():
            return runner.rerun(plan.batch_spec(POLICY, batch_number), lambda fraction: None)[row]

    def verify(self, context: EvaluationContext) -> Verdict:
        """Check the evaluation itself. This happens in this process, also with a dispatcher."""
        from pytest_policyeval.verify.checks import verdict_of, verify

        self.confirm(context, judges=True)
        timed = partial(self._timeout.watching, f"a batch of {context.plan.name} for --policy-verify")
        with self.reporting_errors(), context.running():
            self._close_runner()
            return verdict_of(verify(context.job(), self._heartbeat(None), timed))

    def has_recording_jobs(self, plan: EvaluationPlan) -> bool:
        """Say whether an evaluation is complete, and has episodes left to record."""
        if self.connection.call(Complete(plan.name)) is not True:
            return False
        return self.connection.call(NeedRecordingJob(plan.name, take=False)) is True

    def record_all(self, context: EvaluationContext) -> None:
        """Do the evaluation's recording jobs until none is left."""
        context.prepare()
        rendering: deque[Iterable[RecordingResult]] = deque()
        while isinstance(job := self._ask(NeedRecordingJob(context.plan.name, take=True)), RecordingJob):
            later = self._start_recording(context, job)
            if isinstance(job, RecordEpisodes) and job.filmed:
                rendering.append(later)
            if len(rendering) > _MOST_JOBS_RENDERING:
                self._send_all(rendering.popleft())
        for later in rendering:
            self._send_all(later)

    def record(self, context: EvaluationContext, job: RecordingJob) -> None:
        self._send_all(self._start_recording(context, job))

    def _start_recording(self, context: EvaluationContext, job: RecordingJob) -> Iterable[RecordingResult]:
        """Send the job's results that need no camera frames, and return the others."""
        from pytest_policyeval.recording.recorder import do_recording_job

        runner = self._runner(context, job.batch if isinstance(job, RecordEpisodes) else None)
        timed = partial(self._timeout.watching, f"a replay of {context.plan.name} for its recordings")
        results = do_recording_job(runner, job, self._heartbeat(None), timed)
        self._send_all(results.soon)
        return results.later

    def _send_all(self, results: Iterable[RecordingResult]) -> None:
        for result in results:
            self.connection.send(result)

    def close(self) -> None:
        try:
            if self._dispatcher is not None:
                self._dispatcher.close()
        except KeyboardInterrupt:
            raise PolicyEvalError("the run was cancelled at its end.") from None
        finally:
            self._close_runner()

    def _runner(self, context: EvaluationContext, batch: BatchSpec | None = None) -> Runner:
        """Return the runner of the evaluation, or of one of its batches, and build it if need be."""
        made_from = context.prepare()
        settings = _RunnerSettings.of(context.plan, batch)
        if self._open is not None and self._open.context.plan is context.plan and self._open.settings == settings:
            # Tests in another order may have torn a module's fixtures down and made new ones.
            earlier = self._open.made_from
            if all(earlier[name] is value for name, value in made_from.items()):
                return self._open.runner
        with self._timed(f"loading {context.plan.name} and its checkpoints"):
            from pytest_policyeval.rollout.runner import Runner

            self._close_runner()
            with context.running():
                job = context.job()
                if settings == _RunnerSettings.of(context.plan):
                    runner = Runner(job)
                    self.connection.send(Describe(context.plan.name, runner.described_setup))
                else:
                    runner = Runner(settings.applied_to(job), checks=False)
            self._open = _OpenRunner(context, made_from, runner, settings)
        return runner

    def _close_runner(self) -> None:
        opened, self._open = self._open, None
        if opened is not None:
            with opened.context.running():
                opened.runner.close()
            if opened.settings.candidate is not None:
                del opened
                release_memory()

    @contextmanager
    def _timed(self, what: str) -> Iterator[None]:
        with self.reporting_errors():
            # Importing torch takes seconds that are no fault of the user's task.
            import_module("pytest_policyeval.rollout.runner")
            with self._timeout.watching(what):
                yield

    @contextmanager
    def reporting_errors(self) -> Iterator[None]:
        """Tell the coordinator of any error at once: a test could catch it, and other workers may be waiting."""
        try:
            yield
        except (KeyboardInterrupt, RunStopped):
            raise
        except PolicyEvalError as error:
            self.connection.send(Fail(str(error)))
            raise
        except BaseException as error:
            explained = explain(error, "the evaluation was stopped")
            self.connection.send(Fail(str(explained)))
            raise explained from error

    def _heartbeat(self, batch: BatchSpec | None) -> Callable[[float], None]:
        """Return what a rollout calls after each step. `batch` is None for a replay, which has no progress."""
        due = 0.0

        def beat(fraction: float) -> None:
            nonlocal due
            now = time.monotonic()
            if now < due:
                return
            due = now + _PROGRESS_SECONDS
            if self.connection.stopped is not None:
                raise RunStopped(self.connection.stopped)
            if batch is not None:
                self.connection.send(Progress(batch, fraction))

        return beat
