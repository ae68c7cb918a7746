"""The cases that report.json offers to `policyeval pin`, which only copies them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from pytest_policyeval.results.result import interleaved_failures
from pytest_policyeval.results.searches.wording import case_headline, how_it_failed
from pytest_policyeval.results.summary import EvaluationSummary
from pytest_policyeval.schema.batch import BatchSpec
from pytest_policyeval.schema.cases.case import PinnedCase, Place
from pytest_policyeval.schema.diagnostics import BatchDiagnostics
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.schema.plan import POLICY, EvaluationPlan, evaluation_name
from pytest_policyeval.schema.searches import FoundCase

MAX_OFFERED_FAILURES = 1_000
# This lets one of 16 seeds fail, as it may for a policy that is nearly always right there.
_MUST_SUCCEED = 0.9


def of_failures(evaluation: EvaluationSummary) -> dict[int, PinnedCase]:
    """Return a case for each of the policy's failures, by episode number. Of too many, the worst of each kind stay."""
    plan = evaluation.plan
    failures = interleaved_failures(evaluation.policy)
    recorded = [row for row in failures[MAX_OFFERED_FAILURES:] if evaluation.recording(POLICY, row.number)]
    diagnostics = evaluation.diagnostics.get(POLICY, ())
    cases = {}
    for row in sorted(failures[:MAX_OFFERED_FAILURES] + recorded, key=lambda row: row.number):
        number, place = divmod(row.number, plan.batch)
        cases[row.number] = replace(
            _of_episode(plan, plan.batch_spec(POLICY, number), row),
            note=f"{evaluation.label(POLICY)}: {how_it_failed(row)}",
            drawn=tuple(plan.varied),
            start=_start(diagnostics, number, place),
        )
    return cases


def of_found(plan: EvaluationPlan, case: FoundCase, start: Mapping[str, float]) -> PinnedCase | None:
    """Return a search's case as it is pinned, or None if it could pass for the policy that it was found in."""
    if not case.seeds:
        return None
    batch, row, _ = case.example
    return replace(
        _of_episode(plan, batch, row),
        name=case.name,
        seeds=case.seeds,
        must_succeed=_MUST_SUCCEED if len(case.seeds) > 1 else 1.0,
        note=f"{plan.checkpoints[POLICY].label} {case_headline(plan, case)}",
        start=start,
    )


def _of_episode(plan: EvaluationPlan, batch: BatchSpec, row: EpisodeResult) -> PinnedCase:
    return PinnedCase(
        name=f"episode-{row.number}",
        evaluation=evaluation_name(plan.task, plan.split),
        conditions=row.conditions,
        seeds=(row.seed,),
        place=Place(batch.number, batch.width, row.number % batch.width, batch.counted),
        adversary=plan.adversary.label if plan.adversary else None,
        actions=plan.actions,
        engine=plan.engine,
        failed_by=plan.checkpoints[POLICY].content_digest,
    )


def _start(diagnostics: Sequence[BatchDiagnostics], number: int, row: int) -> dict[str, float]:
    if number >= len(diagnostics):
        return {}
    return diagnostics[number].start_of(row)
