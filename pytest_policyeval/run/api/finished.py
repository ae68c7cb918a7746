"""What `evaluate()` returns: results that can be read, and that simulate nothing more."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NoReturn

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.gates.evaluation import Evaluation, Suite
from pytest_policyeval.gates.pool import EpisodePool, Verdict
from pytest_policyeval.results.cases.result import CaseResult
from pytest_policyeval.results.result import Result
from pytest_policyeval.results.summary import RunSummary
from pytest_policyeval.results.sweeps.result import SweepResult
from pytest_policyeval.schema.cases.case import PinnedCase
from pytest_policyeval.schema.conditions.sweep import EnvelopeRate, SweepPlan
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.schema.plan import EvaluationPlan
from pytest_policyeval.schema.searches import SearchPlan, SearchResult

SUITE_NAME = "suite"
_STOPPED = (
    "this evaluation stopped early, at a moment that its gates chose, so no other gate can be judged on it. "
    "Pass the gate in gates=, or leave out early_stop."
)


class FinishedEpisodes:
    """An episode source over a finished run. A live model trains on, so nothing can be simulated later."""

    def __init__(self, run: RunSummary) -> None:
        self._results = {each.name: each.results for each in run.evaluations}
        self._sweeps = {(each.name, sweep.plan): sweep for each in run.evaluations for sweep in each.sweeps}
        self._searches = {
            (each.name, search.result.plan): search.result for each in run.evaluations for search in each.searches
        }
        self._cases = {(each.name, result.case.name): result for each in run.evaluations for result in each.cases}

    def result(self, plan: EvaluationPlan, role: str) -> Result:
        return self._results[plan.name][role]

    def batch(self, plan: EvaluationPlan, number: int) -> Mapping[str, Sequence[EpisodeResult]]:
        results = self._results[plan.name]
        if any(result.stopped for result in results.values()):
            raise PolicyEvalError(_STOPPED)
        start = number * plan.batch
        return {role: result.rows[start : start + plan.batch] for role, result in results.items()}

    def keep(self, plan: EvaluationPlan, episodes: int) -> None:
        """Do nothing, because all of them are kept."""

    def confirm(self, plan: EvaluationPlan) -> None:
        """Do nothing, because they stand for the task as it was in the call."""

    def sweep(self, plan: EvaluationPlan, sweep: SweepPlan) -> SweepResult:
        if (plan.name, sweep) not in self._sweeps:
            raise PolicyEvalError(
                f"this sweep of {sweep.name} did not run in evaluate(), and cannot run now, since the policy may have "
                "changed. Call sweep() in a function in gates=, or ask for it with sweep=."
            )
        return self._sweeps[plan.name, sweep]

    def report_envelope(self, plan: EvaluationPlan, sweep: SweepPlan, rate: EnvelopeRate) -> None:
        """Do nothing, because the reports are written."""

    def search(self, plan: EvaluationPlan, search: SearchPlan) -> SearchResult:
        if (plan.name, search) not in self._searches:
            raise PolicyEvalError(
                "this search did not run in evaluate(), and cannot run now, since the policy may have changed. "
                "Call search() with the same arguments in a function in gates=, or ask for it with search=."
            )
        return self._searches[plan.name, search]

    def case(self, plan: EvaluationPlan, case: PinnedCase) -> CaseResult:
        return self._cases[plan.name, case.name]


class _NoMoreVerdicts(list[Verdict]):
    """Every gate notes its verdict before it returns, so this refuses all of them."""

    def append(self, verdict: Verdict) -> NoReturn:
        raise PolicyEvalError(_STOPPED)


def finished(run: RunSummary, is_suite: bool) -> Evaluation | Suite:
    plans = [each.plan for each in run.evaluations]
    verdicts: list[Verdict] = []
    if any(each.stopped_early for each in run.evaluations):
        verdicts = _NoMoreVerdicts()
    else:
        plans = [replace(plan, early_stop=False) for plan in plans]
    source = FinishedEpisodes(run)
    if is_suite:
        return Suite(EpisodePool(SUITE_NAME, plans, source, plans, is_suite=True), verdicts)
    return Evaluation(EpisodePool(plans[0].name, plans, source), verdicts)
