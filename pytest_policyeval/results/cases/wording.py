"""What gates and reports say of a pinned case."""

from collections.abc import Iterator, Sequence

from pytest_policyeval.base.formatting import counted
from pytest_policyeval.results.searches.wording import conditions_text, how_it_failed
from pytest_policyeval.schema.plan import EvaluationPlan
from pytest_policyeval.schema.setup import Notice

from .result import CaseResult


def how_it_went(plan: EvaluationPlan, result: CaseResult) -> str:
    """Return sentences on how a case's episodes did."""
    case = result.case
    where = ""
    if plan.conditions:
        where = f" with {conditions_text(plan, result.episodes[0].row.conditions)}"
    text = f"It succeeded on {result.succeeded:,} of its {counted(len(case.seeds), 'seed')}{where}"
    if result.holds:
        return f"{text}."
    row = result.failures[0].row
    return f"{text}, and must on {case.needed:,}. Seed {row.seed}: {how_it_failed(row)}."


def about_cases(results: Sequence[CaseResult]) -> Iterator[Notice]:
    """Say which known cases no longer fail."""
    for result in results:
        if result.case.known and result.holds:
            yield Notice(
                "known case passes",
                f'The case {result.case.name} is marked as known, and no longer fails. Set its "known" to false, so '
                "that it gates again.",
            )
