"""This module writes report.json, which report.schema.json beside it describes."""

import json
from dataclasses import asdict
from typing import Any

from pytest_policyeval.results.certificate import Certificate
from pytest_policyeval.results.summary import AdversarySet, EvaluationSummary, Gated, RunSummary, SuiteSummary
from pytest_policyeval.results.sweeps.curve import Curve
from pytest_policyeval.results.sweeps.result import SweepResult
from pytest_policyeval.schema.choices import Bisection, Selection
from pytest_policyeval.schema.plan import BASELINE, POLICY
from pytest_policyeval.schema.recordings import traces_folder

from .advice import next_steps
from .cases_json import cases_json
from .json_values import nan_to_none, rate_json
from .tested_json import as_baseline_json, checkpoint_json, tested_json
from .wording import violation_bound

SCHEMA_VERSION = 1

_COMPARISON_FIELDS = (
    "verdict",
    "improved",
    "regressed",
    "difference",
    "low",
    "high",
    "p_value",
    "level",
    "approximate",
    "paired",
)
_SWEEP_COMPARISON_FIELDS = ("worse_at", "worse_overall", "difference", "level", "approximate", "paired")
_MEAN_FIELDS = ("mean", "low", "high", "n", "better")


def report_json(run: RunSummary) -> str:
    """Return the text of report.json."""
    # The results folder recognises the file by its first two keys.
    report = {
        "schema_version": SCHEMA_VERSION,
        "run_id": run.run_id,
        "passed": run.passed,
        "time": run.origin.time,
        "git": {"commit": run.origin.commit, "dirty": run.origin.dirty},
        "tags": run.origin.tags,
        "selection": asdict(run.choice) if isinstance(run.choice, Selection) else None,
        "bisection": asdict(run.choice) if isinstance(run.choice, Bisection) else None,
        "evaluations": [_evaluation(evaluation) for evaluation in run.evaluations],
        "suites": [_suite(suite) for suite in run.suites],
        "adversaries": [_adversary_set(adversaries) for adversaries in run.adversary_sets],
        "versions": run.versions,
    }
    return json.dumps(report, indent=2, allow_nan=False) + "\n"


def _evaluation(evaluation: EvaluationSummary) -> dict[str, Any]:
    plan = evaluation.plan
    return {
        "name": plan.name,
        "task": plan.task,
        "split": plan.split,
        "labels": evaluation.setup.task.labels,
        "tested": tested_json(plan, evaluation.setup, evaluation.episodes),
        "conditions": plan.described_conditions(),
        "planned": plan.episodes,
        "stopped_early": evaluation.stopped_early,
        "result": _result(evaluation, POLICY),
        "baseline": _result(evaluation, BASELINE) if evaluation.baseline else None,
        **_verdicts(evaluation),
        "sweeps": [_sweep(sweep) for sweep in evaluation.sweeps],
        "next": [asdict(step) for step in next_steps(evaluation)],
        "recordings": [asdict(recording) for recording in evaluation.recordings],
        "traces": traces_folder(plan.name) if evaluation.traced else None,
        **cases_json(evaluation),
        "as_baseline": as_baseline_json(evaluation),
    }


def _sweep(sweep: SweepResult) -> dict[str, Any]:
    comparison = None
    if sweep.comparison:
        comparison = _fields(sweep.comparison, _SWEEP_COMPARISON_FIELDS)
    return {
        **asdict(sweep.plan),
        "unit": sweep.condition.unit,
        "nominal": sweep.condition.nominal,
        "fixed": sweep.fixed,
        "result": _curve(sweep, sweep.policy),
        "baseline": _curve(sweep, sweep.baseline) if sweep.baseline else None,
        "comparison": comparison,
    }


def _curve(sweep: SweepResult, curve: Curve) -> dict[str, Any]:
    points = [
        {
            "value": value,
            "success": rate_json(result.success),
            "metrics": {name: _fields(mean, _MEAN_FIELDS) for name, mean in result.metrics.items()},
            "problems": len(result.problems),
            "distinct_episodes": result.distinct_episodes,
        }
        for value, result in curve.results.items()
    ]
    envelopes = []
    if sweep.plan.is_ordered and curve.success:
        for asked in sweep.rates:
            low, high = curve.envelope(asked) or (None, None)
            envelopes.append({**asked._asdict(), "low": low, "high": high})
    return {"points": points, "envelopes": envelopes}


def _adversary_set(adversaries: AdversarySet) -> dict[str, Any]:
    return {
        "name": adversaries.name,
        "evaluations": [member.name for member in adversaries.members],
        "strongest": adversaries.strongest.name,
    }


def _suite(suite: SuiteSummary) -> dict[str, Any]:
    return {
        "name": suite.name,
        "evaluations": [member.name for member in suite.members],
        "stopped_early": suite.stopped_early,
        "result": _counts(suite, POLICY),
        "baseline": _counts(suite, BASELINE) if suite.baseline else None,
        **_verdicts(suite),
    }


def _verdicts(gated: Gated) -> dict[str, Any]:
    comparison = None
    if gated.comparison:
        comparison = _fields(gated.comparison, _COMPARISON_FIELDS)
    return {
        "comparison": comparison,
        "gates": [{"name": gate.name, "status": gate.status, "message": gate.message} for gate in gated.gates],
        "notices": [asdict(notice) for notice in gated.notices],
    }


def _result(evaluation: EvaluationSummary, role: str) -> dict[str, Any]:
    result = evaluation.results[role]
    return {
        "checkpoint": checkpoint_json(evaluation.plan, evaluation.setup, role),
        **_counts(evaluation, role),
        "failure_groups": [{"missed": group.missed, "episodes": group.episodes} for group in result.failure_groups],
        "distinct_episodes": result.distinct_episodes,
        "spot_checks": [check._asdict() for check in evaluation.spot_checks.get(role, ())],
        "cost": asdict(evaluation.costs[role]) if role in evaluation.costs else None,
    }


def _fields(source: object, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: nan_to_none(getattr(source, name)) for name in names}


def _certificate(certificate: Certificate) -> dict[str, Any]:
    return {
        "precision": rate_json(certificate.precision),
        "false_safe": rate_json(certificate.false_safe),
        "calibration": [
            {"low": each.low, "high": each.high, "success": rate_json(each.success)} for each in certificate.calibration
        ],
        "ungraded": certificate.ungraded,
    }


def _counts(gated: Gated, role: str) -> dict[str, Any]:
    result = gated.results[role]
    counts: dict[str, Any] = {
        "episodes": len(result.rows),
        "succeeded": None,
        "rate": None,
        "low": None,
        "high": None,
        "safe": rate_json(result.safe),
        "violation_bound": None,
        "reach_avoid": rate_json(result.reach_avoid),
        "certificate": None,
        "checks": {name: _fields(rate, ("count", "n")) for name, rate in result.checks.items()},
        "endings": result.endings,
        "metrics": {name: _fields(mean, _MEAN_FIELDS) for name, mean in result.metrics.items()},
        "problems": len(result.problems),
        "clipped": result.clipped,
    }
    if result.success:
        counts["succeeded"] = result.success.count
        counts.update(_fields(result.success, ("rate", "low", "high")))
    if result.safe:
        counts["violation_bound"] = nan_to_none(violation_bound(result))
    if role in gated.certificates:
        counts["certificate"] = _certificate(gated.certificates[role])
    return counts
