"""The coordinator answers the workers, and turns what they delivered into a summary and its reports."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from pytest_policyeval.base.errors import error_context
from pytest_policyeval.run.connection import Reply
from pytest_policyeval.schema.choices import Bisection, Selection
from pytest_policyeval.schema.conditions.sweep import USUAL_ENVELOPE_RATE, EnvelopeRate
from pytest_policyeval.schema.messages import (
    Answer,
    CaseRan,
    Chose,
    Fail,
    Message,
    NeedRecordingJob,
    OnlyRecording,
    RecordingDone,
    Searched,
)
from pytest_policyeval.schema.origin import Origin
from pytest_policyeval.schema.plan import BASELINE, EvaluationPlan, RunPlan
from pytest_policyeval.schema.prices import Prices
from pytest_policyeval.schema.recordings import RecordingResult

from .explorations import Explorations
from .ledger import Ledger
from .recording_queue import RecordingQueue
from .stored_baselines import StoredBaselines

# These import numpy, which a run that evaluates nothing must not pay for.
if TYPE_CHECKING:
    from pytest_policyeval.reports.folder import ResultsFolder
    from pytest_policyeval.results.summary import EvaluationSummary, Gate, RunSummary
    from pytest_policyeval.results.sweeps.result import SweepResult


class Summarised(NamedTuple):
    # None if no evaluation was finished.
    run: RunSummary | None
    # The names of the evaluations that lack episodes.
    unfinished: list[str]


class Coordinator:
    """Keeps one run's ledger and recordings. `record` is how many episodes to record, or their numbers.

    `check_report` is called with each stored baseline's report before that is read, and may refuse it. `videos` is
    how many recordings get camera frames, or None for all.
    """

    def __init__(
        self, record: int | Sequence[int], check_report: Callable[[Path], None], videos: int | None = None
    ) -> None:
        self.ledger = Ledger(StoredBaselines(check_report))
        self.origin = Origin()
        self._choice: Selection | Bisection | None = None
        self._recordings = RecordingQueue(record, videos)
        # The workers whose errors cost only recordings.
        self._recorders: set[str] = set()
        # For each worker whose part in the verdict is over, how many ends of tests it reported.
        self.finished_tests: list[int] = []
        self.has_begun_recording = False
        self._explorations = Explorations(self.ledger, self._recordings)

    @property
    def plan(self) -> RunPlan:
        return self.ledger.plan or RunPlan()

    def handle(self, worker: str, message: Message, reply: Reply) -> None:
        if isinstance(message, NeedRecordingJob):
            job = self._recording_job(message)
            self.has_begun_recording |= job is not False
            reply(job)
        elif isinstance(message, OnlyRecording):
            self._recorders.add(worker)
            self.finished_tests.append(message.finished_tests)
        elif isinstance(message, RecordingDone):
            self._recorders.discard(worker)
        elif isinstance(message, Fail) and worker in self._recorders:
            self.stop_recording(message.reason)
        elif isinstance(message, Chose):
            self._choice = message.choice
        elif isinstance(message, Searched | CaseRan):
            self._explorations.accept(self._plan_of(message.evaluation), message)
        elif isinstance(message, RecordingResult):
            try:
                self._recordings.accept(message)
            except OSError as error:
                self.ledger.fail(f"the traces could not be stored in the temporary folder: {error.strerror}.")
        else:
            self.ledger.handle(worker, message, reply)

    def _plan_of(self, evaluation: str) -> EvaluationPlan:
        return next(each for each in self.plan.evaluations if each.name == evaluation)

    def _recording_job(self, message: NeedRecordingJob) -> Answer:
        if self.ledger.error is not None:
            return False
        plan = self._plan_of(message.evaluation)
        if message.take and self._recordings.has_videos_left:
            complete = [each for each in self.plan.evaluations if self.ledger.is_complete(each.name)]
            self._recordings.share_out_videos(
                [(each, partial(self.ledger.rows, each)) for each in complete],
                are_all=len(complete) == len(self.plan.evaluations),
            )
        return self._recordings.next_job(plan, partial(self.ledger.rows, plan), message.take)

    def stop_recording(self, reason: str) -> None:
        """Note why some recordings will not come. The first reason stands."""
        self._recordings.give_up(reason.partition("\n")[0])

    def summarise(
        self, gates: Mapping[str, Sequence[Gate]], *, passed: bool, prices: Prices, traced: bool
    ) -> Summarised:
        """Summarise the finished evaluations and suites. `gates` are by the name of an evaluation or a suite."""
        from pytest_policyeval.results.summary import RunSummary, SuiteSummary

        finished = {}
        unfinished = []
        for plan in self.plan.evaluations:
            summary = self._summarise_evaluation(plan, gates, prices, traced)
            if summary is None:
                unfinished.append(plan.name)
            else:
                finished[plan.name] = summary
        if not finished:
            return Summarised(None, unfinished)
        suites = []
        for name, members in self.plan.suites.items():
            if finished.keys() >= set(members):
                suites.append(SuiteSummary(name, [finished[member] for member in members], gates.get(name, [])))
        run = RunSummary(list(finished.values()), passed, suites, origin=self.origin, choice=self._choice)
        return Summarised(run, unfinished)

    def _summarise_evaluation(
        self, plan: EvaluationPlan, gates: Mapping[str, Sequence[Gate]], prices: Prices, traced: bool
    ) -> EvaluationSummary | None:
        from pytest_policyeval.results.result import Result
        from pytest_policyeval.results.summary import EvaluationSummary

        results = {}
        for role in plan.checkpoints:
            rows = self.ledger.rows(plan, role)
            if rows is None:
                return None
            results[role] = Result(rows, plan.rules, stopped=len(rows) < plan.episodes)
        suites = [name for name, members in self.plan.suites.items() if plan.name in members]
        setup = self.ledger.setups[plan.name]
        if plan.is_stored(BASELINE):
            setup = replace(setup, policies={**setup.policies, BASELINE: self.ledger.stored.setups[plan.name]})
        summary = EvaluationSummary(
            plan,
            setup,
            results,
            gates.get(plan.name, []),
            diagnostics=self.ledger.diagnostics(plan),
            prices=prices,
            traced=traced,
            in_gated_suite=any(gates.get(name) for name in suites),
            sweeps=self._sweeps(plan, gates.get(plan.name, [])),
            searches=self._explorations.searches(plan),
            cases=self._explorations.cases(plan),
        )
        return self._recordings.with_recordings(summary)

    def _sweeps(self, plan: EvaluationPlan, gates: Sequence[Gate]) -> list[SweepResult]:
        """Return the finished sweeps, in an order that does not depend on who ran them."""
        from pytest_policyeval.results.sweeps.result import SweepResult

        # A sweep of which no rate was asked is reported at the evaluation's own.
        usual = EnvelopeRate(max((rate for gate in gates for rate in gate.rates), default=USUAL_ENVELOPE_RATE))
        finished = self.ledger.finished_sweeps(plan)
        names = list(plan.conditions)
        ordered = sorted(finished, key=lambda sweep: (names.index(sweep.name), astuple(sweep)))
        sweeps = []
        for each in ordered:
            sweep = SweepResult.of(plan, each, self.ledger.rows_of, sorted(finished[each] or [usual]))
            sweeps.append(replace(sweep, batch_notices=self.ledger.notices_of(plan.swept_batches(each))))
        return sweeps

    def write_reports(self, run: RunSummary, folder: ResultsFolder, started_in: Path) -> None:
        from pytest_policyeval.reports.write import write_reports

        with error_context("the reports could not be written"):
            write_reports(run, folder, self._recordings.files_of(run), started_in)

    def close(self) -> None:
        self._recordings.close()
