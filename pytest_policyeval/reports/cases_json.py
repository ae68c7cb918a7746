"""This module writes the parts of report.json that hold searches, pinned cases and what can be pinned."""

from dataclasses import asdict
from typing import Any

from pytest_policyeval.results.cases.result import CaseResult
from pytest_policyeval.results.searches.summary import SearchSummary
from pytest_policyeval.results.searches.wording import missed_checks, rate_of_failure
from pytest_policyeval.results.summary import EvaluationSummary
from pytest_policyeval.schema.cases.file import as_json
from pytest_policyeval.schema.searches import FoundCase, Tally

from . import offered_cases
from .cases import found_case_lines
from .json_values import rate_json


def cases_json(evaluation: EvaluationSummary) -> dict[str, Any]:
    """Return an evaluation's `searches`, `cases` and `failures`."""
    found: dict[str, Any] = {
        "searches": [_search(evaluation, search) for search in evaluation.searches],
        "cases": [_pinned(evaluation, result) for result in evaluation.cases],
    }
    # A comparison of two stored runs has no starting values, and a case without them would not notice a moved start.
    if evaluation.diagnostics:
        failures = offered_cases.of_failures(evaluation)
        found["failures"] = [{"episode": number, "pin": as_json(case)} for number, case in failures.items()]
    return found


def _search(evaluation: EvaluationSummary, search: SearchSummary) -> dict[str, Any]:
    result = search.result
    return {
        "budget": result.plan.budget,
        "guide": result.guide,
        "regression": result.plan.regression,
        "looked": result.looked,
        "episodes": result.episodes,
        "found_after": result.found_after,
        "unconfirmed": result.unconfirmed,
        "cases": [_found(evaluation, search, case) for case in result.cases],
    }


def _found(evaluation: EvaluationSummary, search: SearchSummary, case: FoundCase) -> dict[str, Any]:
    row = case.example.row
    lines = found_case_lines(evaluation, case)
    offer = offered_cases.of_found(evaluation.plan, case, search.starts[case.name])
    return {
        "name": case.name,
        "conditions": case.conditions,
        "causes": case.causes,
        "episode": row.number,
        "seed": row.seed,
        "missed": missed_checks(row),
        **_tally(case.tally),
        "without": {name: _tally(tally) for name, tally in case.without.items()},
        "recordings": [asdict(each.recording) for each in lines.recordings],
        "replay": lines.replay,
        "pin": None if offer is None else as_json(offer),
    }


def _tally(tally: Tally) -> dict[str, Any]:
    return {"fails": rate_json(rate_of_failure(tally)), "baseline_failed": tally.baseline_failed}


def _pinned(evaluation: EvaluationSummary, result: CaseResult) -> dict[str, Any]:
    recordings = [each.recording for each in evaluation.case_recordings if each.case == result.recording_name]
    return {
        "name": result.case.name,
        "conditions": result.episodes[0].row.conditions,
        "episodes": len(result.episodes),
        "succeeded": result.succeeded,
        "needed": result.case.needed,
        "holds": result.holds,
        "known": result.case.known,
        "recordings": list(map(asdict, recordings)),
    }
