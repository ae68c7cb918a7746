"""The coordinator's record of the searches and the pinned cases that gates have finished."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

from pytest_policyeval.schema.cases.case import PinnedCase, episodes_of
from pytest_policyeval.schema.messages import CaseRan, Searched
from pytest_policyeval.schema.plan import BASELINE, EvaluationPlan
from pytest_policyeval.schema.recordings import BASELINE_RUN, FAILURE, REGRESSION
from pytest_policyeval.schema.searches import SearchPlan, SearchResult

from .ledger import Ledger
from .recording_queue import RecordingQueue

# These import numpy, which a run that evaluates nothing must not pay for.
if TYPE_CHECKING:
    from pytest_policyeval.results.cases.result import CaseResult
    from pytest_policyeval.results.searches.summary import SearchSummary


class Explorations:
    """Keeps each evaluation's searches and pinned cases, and has their failures recorded."""

    def __init__(self, ledger: Ledger, recordings: RecordingQueue) -> None:
        self._ledger = ledger
        self._recordings = recordings
        self._lock = threading.Lock()
        self._searches: dict[str, dict[SearchPlan, SearchResult]] = {}
        self._cases: dict[str, dict[str, CaseResult]] = {}

    def accept(self, plan: EvaluationPlan, message: Searched | CaseRan) -> None:
        with self._lock:
            if isinstance(message, Searched):
                self._add_search(plan, message.result)
            else:
                self._add_case(plan, message.case)

    def _add_search(self, plan: EvaluationPlan, result: SearchResult) -> None:
        self._searches.setdefault(plan.name, {})[result.plan] = result
        for case in result.cases:
            batch, row, baseline = case.example
            if baseline is None:
                self._recordings.add_case(case.name, batch, row, FAILURE)
            else:
                self._recordings.add_case(case.name, batch, row, REGRESSION)
                self._recordings.add_case(case.name, plan.as_played_by(batch, BASELINE), baseline, BASELINE_RUN)

    def _add_case(self, plan: EvaluationPlan, case: PinnedCase) -> None:
        from pytest_policyeval.results.cases.result import CaseResult

        episodes = episodes_of(case, plan)
        result = CaseResult.of(case, episodes, lambda batch: self._ledger.rows_of([batch]))
        self._cases.setdefault(plan.name, {})[case.name] = result
        if not (result.holds or case.known):
            batch, row, _ = result.failures[0]
            self._recordings.add_case(result.recording_name, batch, row, FAILURE)

    def searches(self, plan: EvaluationPlan) -> list[SearchSummary]:
        """Return an evaluation's searches, in an order that does not depend on who ran them."""
        from pytest_policyeval.results.searches.summary import SearchSummary

        results = self._searches.get(plan.name, {})
        summaries = []
        for search in sorted(results, key=lambda each: (each.regression, each.budget, each.guide or "")):
            result = results[search]
            starts = {}
            for case in result.cases:
                batch, row, _ = case.example
                starts[case.name] = self._ledger.start_of(batch, row.number % batch.width)
            rows = [self._ledger.rows_of([each.batch]) for each in result.batches]
            notices = self._ledger.notices_of(each.batch for each in result.batches)
            summaries.append(SearchSummary(plan, result, rows, starts, notices))
        return summaries

    def cases(self, plan: EvaluationPlan) -> list[CaseResult]:
        """Return an evaluation's pinned cases, by name."""
        results = self._cases.get(plan.name, {})
        return [results[name] for name in sorted(results)]
