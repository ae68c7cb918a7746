"""report.json. report.schema.json, beside this file, describes it."""

import json
import math
from dataclasses import asdict
from typing import Any

from pytest_policyeval.results.certificate import Certificate
from pytest_policyeval.results.result import Rate
from pytest_policyeval.results.summary import EvaluationSummary, Gated, RunSummary, SuiteSummary
from pytest_policyeval.schema.plan import ADVERSARY, BASELINE, POLICY
from pytest_policyeval.schema.recordings import traces_folder

from .advice import next_steps
from .wording import violation_bound

SCHEMA_VERSION = 1


def report_json(run: RunSummary) -> str:
    report = {
        "schema_version": SCHEMA_VERSION,
        "run_id": run.run_id,
        "passed": run.passed,
        "evaluations": [_evaluation(evaluation) for evaluation in run.evaluations],
        "suites": [_suite(suite) for suite in run.suites],
        "adversaries": [
            {"name": each.name, "evaluations": [one.name for one in each.members], "strongest": each.strongest.name}
            for each in run.contests
        ],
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
        "tested": {
            **{
                name: value
                for name, value in asdict(evaluation.setup.task).items()
                if name not in ("labels", "has_stages", "has_margins", "on_gpu", "bounds_from_env")
            },
            "episodes": evaluation.episodes,
            "batch": plan.batch,
            "seed": plan.seed,
            "seeds": plan.seeding,
            "seed_offset": plan.seed_offset,
            "actions": plan.actions,
            "clip": plan.clip,
            "allow_infinite": plan.allow_infinite,
            "spot_check": plan.spot_check,
            "rules": plan.rules,
            "adversary": _checkpoint(evaluation, ADVERSARY) if plan.adversary else None,
        },
        "planned": plan.episodes,
        "stopped_early": evaluation.stopped_early,
        "result": _result(evaluation, POLICY),
        "baseline": _result(evaluation, BASELINE) if evaluation.baseline else None,
        **_verdicts(evaluation),
        "next": [asdict(step) for step in next_steps(evaluation)],
        "recordings": [asdict(recording) for recording in evaluation.recordings],
        "traces": traces_folder(plan.name) if evaluation.traced else None,
    }


def _suite(suite: SuiteSummary) -> dict[str, Any]:
    return {
        "name": suite.name,
        "evaluations": [each.name for each in suite.members],
        "stopped_early": suite.stopped_early,
        "result": _counts(suite, POLICY),
        "baseline": _counts(suite, BASELINE) if suite.baseline else None,
        **_verdicts(suite),
    }


def _verdicts(gated: Gated) -> dict[str, Any]:
    keys = ("verdict", "improved", "regressed", "difference", "low", "high", "p_value", "level", "approximate")
    return {
        "comparison": {key: known(getattr(gated.comparison, key)) for key in keys} if gated.comparison else None,
        "gates": [{"name": gate.name, "status": gate.status, "message": gate.message} for gate in gated.gates],
        "notices": [asdict(notice) for notice in gated.notices],
    }


def _result(evaluation: EvaluationSummary, role: str) -> dict[str, Any]:
    result = evaluation.results[role]
    return {
        "checkpoint": _checkpoint(evaluation, role),
        **_counts(evaluation, role),
        "failure_groups": [{"missed": group.missed, "episodes": group.episodes} for group in result.failure_groups],
        "distinct_episodes": result.distinct_episodes,
        "spot_checks": [check._asdict() for check in evaluation.spot_checks.get(role, ())],
        "cost": asdict(evaluation.costs[role]) if role in evaluation.costs else None,
    }


def _checkpoint(evaluation: EvaluationSummary, role: str) -> dict[str, Any]:
    loaded = evaluation.setup.policies[role]
    return asdict(evaluation.plan.players[role]) | {
        "format": loaded.format,
        "device": loaded.device,
        "files": loaded.files,
    }


def known(value: Any) -> Any:
    """None for a NaN, such as an interval's end after an early stop."""
    return None if isinstance(value, float) and math.isnan(value) else value


def rate_json(rate: Rate | None) -> dict[str, Any] | None:
    return None if rate is None else {key: known(value) for key, value in asdict(rate).items()}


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
    result, certificate = gated.results[role], gated.certificates.get(role)
    success = result.success
    return {
        "episodes": len(result.rows),
        "succeeded": success and success.count,
        "rate": success and success.rate,
        "low": success and known(success.low),
        "high": success and known(success.high),
        "safe": rate_json(result.safe),
        "violation_bound": known(violation_bound(result)) if result.safe else None,
        "reach_avoid": rate_json(result.reach_avoid),
        "certificate": _certificate(certificate) if certificate else None,
        "checks": {name: {"count": rate.count, "n": rate.n} for name, rate in result.checks.items()},
        "endings": result.endings,
        "metrics": {
            name: {key: known(getattr(mean, key)) for key in ("mean", "low", "high", "n", "better")}
            for name, mean in result.metrics.items()
        },
        "problems": len(result.problems),
        "clipped": result.clipped,
    }
