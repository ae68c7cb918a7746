"""What gates and reports say of a pinned case."""

from collections.abc import Iterator, Sequence

from pytest_policyeval.base.formatting import counted
from pytest_policyeval.results.searches.wording import conditions_text, how_it_failed
from pytest_policyeval.schema.plan import POLICY, EvaluationPlan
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


def about_cases(plan: EvaluationPlan, results: Sequence[CaseResult]) -> Iterator[Notice]:
    """Say which known cases no longer fail, and which cases pass for the checkpoint that they were found in."""
    policy = plan.checkpoints[POLICY]
    for result in results:
        if result.holds and policy.content_digest and policy.content_digest == result.case.failed_by:
            yield Notice(
                "case does not repeat",
                f"The case {result.case.name} passes for {policy.label}, the very checkpoint that failed it. Unless "
                "the task, the rules or the case were changed to mend it, the failure does not repeat on this "
                "machine, and the case guards nothing. Search again here, and pin that.",
            )
        if result.case.known and result.holds:
            yield Notice(
                "known case passes",
                f'The case {result.case.name} is marked as known, and no longer fails. Set its "known" to false, so '
                "that it gates again.",
            )
