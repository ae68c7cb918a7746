"""Gives gates their episodes, sweeps, searches and cases, through this process's worker."""

from collections.abc import Mapping, Sequence
from functools import partial

from pytest_policyeval.results.cases.result import CaseResult, refuse_moved_start
from pytest_policyeval.results.result import Result
from pytest_policyeval.results.sweeps.result import SweepResult
from pytest_policyeval.run.connection import RunStopped
from pytest_policyeval.schema.batch import BatchSpec
from pytest_policyeval.schema.cases.case import PinnedCase, episodes_of
from pytest_policyeval.schema.conditions.sweep import EnvelopeRate, SweepPlan
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.schema.messages import CaseRan, Keep, NeedStart, Searched, Searching, Start, Swept
from pytest_policyeval.schema.plan import POLICY, EvaluationPlan
from pytest_policyeval.schema.searches import SearchPlan, SearchResult
from pytest_policyeval.search.run import run_search

from .worker import EvaluationContext, Worker

# By (evaluation, role).
KnownResults = dict[tuple[str, str], Result]


class WorkerEpisodeSource:
    """Simulates episodes as they are asked for. `known` holds the results that earlier gates have read."""

    def __init__(self, worker: Worker, contexts: Sequence[EvaluationContext], known: KnownResults) -> None:
        self._worker = worker
        self._contexts = {context.plan.name: context for context in contexts}
        self._known = known

    def result(self, plan: EvaluationPlan, role: str) -> Result:
        if (plan.name, role) not in self._known:
            self.keep(plan, plan.episodes)
            self._known[plan.name, role] = Result(self._rows(plan, plan.batches(), role), plan.rules)
        return self._known[plan.name, role]

    def batch(self, plan: EvaluationPlan, number: int) -> Mapping[str, Sequence[EpisodeResult]]:
        batches = [plan.batch_spec(role, number) for role in plan.checkpoints]
        return {role: self._rows(plan, batches, role) for role in plan.checkpoints}

    def keep(self, plan: EvaluationPlan, episodes: int) -> None:
        self._worker.connection.send(Keep(plan.name, episodes))

    def confirm(self, plan: EvaluationPlan) -> None:
        self._worker.confirm(self._contexts[plan.name])

    def sweep(self, plan: EvaluationPlan, sweep: SweepPlan) -> SweepResult:
        self._worker.connection.send(Swept(plan.name, sweep))
        # One request for them all lets a cluster, or several ranks, run them at once.
        self._rows(plan, plan.swept_batches(sweep), POLICY)
        return SweepResult.of(plan, sweep, lambda batches: self._rows(plan, batches, batches[0].role))

    def report_envelope(self, plan: EvaluationPlan, sweep: SweepPlan, rate: EnvelopeRate) -> None:
        self._worker.connection.send(Swept(plan.name, sweep, rate))

    def search(self, plan: EvaluationPlan, search: SearchPlan) -> SearchResult:
        send = self._worker.connection.send
        simulate = partial(self._worker.rows_by_batch, self._contexts[plan.name])
        try:
            with self._worker.reporting_errors():
                result = run_search(plan, search, simulate, lambda left: send(Searching(plan.name, left)))
            send(Searched(plan.name, result))
        finally:
            send(Searching(plan.name, 0))
        return result

    def case(self, plan: EvaluationPlan, case: PinnedCase) -> CaseResult:
        episodes = episodes_of(case, plan)
        rows = self._worker.rows_by_batch(self._contexts[plan.name], [*dict.fromkeys(each.batch for each in episodes)])
        start = self._worker.connection.call(NeedStart(*episodes[0]))
        if not isinstance(start, Start):
            raise RunStopped(self._worker.connection.stopped)
        with self._worker.reporting_errors():
            refuse_moved_start(case, start.values)
        self._worker.connection.send(CaseRan(plan.name, case))
        return CaseResult.of(case, episodes, rows.__getitem__)

    def _rows(self, plan: EvaluationPlan, batches: Sequence[BatchSpec], role: str) -> list[EpisodeResult]:
        return self._worker.rows(self._contexts[plan.name], batches, role)
