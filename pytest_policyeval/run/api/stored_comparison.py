"""Compares two stored runs, as the first would have been compared with the second as its baseline."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from pytest_policyeval.base.errors import PolicyEvalError, some_choices
from pytest_policyeval.history.stored.baseline import StoredBaseline
from pytest_policyeval.history.stored.read import StoredEvaluation, StoredRun
from pytest_policyeval.history.stored.rebuild import plan_of, setup_of, sweep_plan_of
from pytest_policyeval.results.result import Result
from pytest_policyeval.results.summary import EvaluationSummary, RunSummary, SuiteSummary
from pytest_policyeval.results.sweeps.result import SweepResult
from pytest_policyeval.run.asked_gates import AskedGates
from pytest_policyeval.run.planning import with_stored_baseline
from pytest_policyeval.schema.batch import BatchSpec
from pytest_policyeval.schema.conditions.sweep import USUAL_ENVELOPE_RATE, EnvelopeRate
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.schema.origin import Origin
from pytest_policyeval.schema.plan import BASELINE, POLICY, EvaluationPlan, RunPlan
from pytest_policyeval.schema.setup import Notice
from pytest_policyeval.schema.significance import shared_levels

from .finished import FinishedEpisodes
from .local_gates import LocalGates, plan_asked_gates


class _Pair(NamedTuple):
    """A pair is one evaluation of the new run, with the old run's episodes as its baseline."""

    summary: EvaluationSummary
    # What the old run calls the evaluation.
    baseline_name: str


def compare_runs(new: StoredRun, old: StoredRun, asked: AskedGates) -> RunSummary:
    """Return the summary of the first run's policy against the second's, with the gates that are asked for."""
    report = new.report
    levels = shared_levels(len(new.evaluations), sum(len(suite.evaluations) > 1 for suite in report.suites))
    pairs = [_paired(new, each, old, levels) for each in new.evaluations]
    by_name = {pair.summary.name: pair.summary for pair in pairs}
    suites = {suite.name: tuple(suite.evaluations) for suite in report.suites}
    if not by_name or any(name not in by_name for members in suites.values() for name in members):
        raise PolicyEvalError(f"{new.path} lacks an evaluation. Restore it, or run it again.")
    _refuse_left_out(new, old, pairs)
    gates = _run_gates(list(by_name.values()), suites, asked)
    for name, each in by_name.items():
        in_gated_suite = any(name in members and suite in gates.gates for suite, members in suites.items())
        by_name[name] = replace(each, gates=gates.gates.get(name, []), in_gated_suite=in_gated_suite)
    pooled = [
        SuiteSummary(name, [by_name[member] for member in members], gates.gates.get(name, []))
        for name, members in suites.items()
    ]
    origin = Origin(report.time, report.tags, report.git.commit, report.git.dirty)
    return RunSummary(
        list(by_name.values()), gates.first_failure is None, pooled, versions=report.versions, origin=origin
    )


def _refuse_left_out(new: StoredRun, old: StoredRun, pairs: Iterable[_Pair]) -> None:
    """Raise if the new run lacks an evaluation. No test selects here, so a part of a run would pass for all of it."""
    used = {pair.baseline_name for pair in pairs}
    if left_out := [each.record.name for each in old.evaluations if each.record.name not in used]:
        raise PolicyEvalError(
            f"{new.path} lacks {some_choices(left_out)} of {old.path}, which would go uncompared. Run all of them, "
            f"or compare only some with pytest --compare={old.path}."
        )


def _paired(new: StoredRun, stored: StoredEvaluation, old: StoredRun, levels: tuple[float, float]) -> _Pair:
    record = stored.record
    if record.stopped_early:
        raise PolicyEvalError(
            f"{new.path} stopped {record.name} early, at a moment that its outcomes chose, so no other comparison "
            "holds for it. Run it without --policy-early-stop."
        )
    try:
        plan, setup = plan_of(stored), setup_of(stored)
    except (KeyError, TypeError, AttributeError) as error:
        raise PolicyEvalError(f"{new.path} is damaged in what {record.name} tested ({error!r}). Restore it.") from None
    plan = with_stored_baseline(replace(plan, level=levels[0], suite_level=levels[1]), old.path, old.path)
    baseline = StoredBaseline(old, plan)
    loaded = baseline.checked(setup, new.report.versions)
    sweeps, notices = _sweeps(plan, stored, baseline)
    if not record.as_baseline:
        notices.append(Notice("unchecked baseline", f"{new.path} has no record of its episodes' models."))
    loaded = replace(loaded, notices=(*loaded.notices, *notices))
    results = {POLICY: Result(stored.rows, plan.rules), BASELINE: Result(baseline.runs_of(stored.rows), plan.rules)}
    setup = replace(setup, policies={**setup.policies, BASELINE: loaded})
    return _Pair(EvaluationSummary(plan, setup, results, [], sweeps=sweeps), baseline.evaluation.record.name)


def _sweeps(
    plan: EvaluationPlan, stored: StoredEvaluation, baseline: StoredBaseline
) -> tuple[list[SweepResult], list[Notice]]:
    """Return the sweeps that both runs have, and a notice for each that only the new one has."""
    shared = [sweep_plan_of(each) for each in baseline.evaluation.record.sweeps]
    sweeps, notices = [], []
    for each, rows in zip(stored.record.sweeps, stored.swept, strict=True):
        sweep = sweep_plan_of(each)
        if sweep in shared:
            rows_of = partial(_swept_rows, sweep.name, rows, baseline)
            sweeps.append(SweepResult.of(plan, sweep, rows_of, [EnvelopeRate(USUAL_ENVELOPE_RATE)]))
        else:
            text = f"The baseline lacks the sweep of {sweep.name}, so that is left out."
            notices.append(Notice("unchecked baseline", text))
    return sweeps, notices


def _swept_rows(
    name: str, swept: Sequence[EpisodeResult], baseline: StoredBaseline, batches: Sequence[BatchSpec]
) -> list[EpisodeResult]:
    value = dict(batches[0].fixed)[name]
    rows = [row for row in swept if row.conditions[name] == value]
    if batches[0].role == BASELINE:
        return baseline.runs_of(rows)
    return rows


def _run_gates(
    evaluations: Sequence[EvaluationSummary], suites: Mapping[str, tuple[str, ...]], asked: AskedGates
) -> LocalGates:
    run = RunPlan(tuple(each.plan for each in evaluations), suites=suites)
    gates = LocalGates(run, FinishedEpisodes(RunSummary(evaluations, passed=True)))
    has_margins = {each.name: each.setup.task.has_margins for each in evaluations}
    for gate in plan_asked_gates(asked, run, has_margins):
        gates.run(gate)
    return gates
