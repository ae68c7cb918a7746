"""The gate of a pinned case."""

from pytest_policyeval.results.cases.result import CaseResult
from pytest_policyeval.results.cases.wording import how_it_went
from pytest_policyeval.schema.plan import EvaluationPlan

from .pool import FAILED, PASSED, Verdict


def gate_case(plan: EvaluationPlan, result: CaseResult) -> Verdict:
    message = how_it_went(plan, result)
    if result.holds:
        return Verdict(PASSED, message)
    if result.case.known:
        message = f"It is known to fail, and still does. {message}"
        return Verdict(PASSED, message, note=message)
    return Verdict(FAILED, message)
