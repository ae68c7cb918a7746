"""report.json. report.schema.json, beside this file, describes it."""

import json
from dataclasses import asdict
from typing import Any

from ..evaluation.results import Result
from ..evaluation.summary import EvaluationSummary, Gated, RunSummary, SuiteSummary
from ..records.plan import BASELINE, POLICY
from ..records.recordings import traces_folder
from .advice import next_steps

SCHEMA_VERSION = 1


def report_json(run: RunSummary) -> str:
    report = {
        "schema_version": SCHEMA_VERSION,
        "run_id": run.run_id,
        "passed": run.passed,
        "evaluations": [_evaluation(evaluation) for evaluation in run.evaluations],
        "suites": [_suite(suite) for suite in run.suites],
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
                if name not in ("labels", "has_stages")
            },
            "episodes": plan.episodes,
            "batch": plan.batch,
            "seed": plan.seed,
            "actions": plan.actions,
            "rules": plan.rules,
        },
        "planned": plan.episodes,
        "stopped_early": False,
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
        "result": _counts(suite.policy),
        "baseline": _counts(suite.baseline) if suite.baseline else None,
        **_verdicts(suite),
    }


def _verdicts(gated: Gated) -> dict[str, Any]:
    keys = ("verdict", "improved", "regressed", "difference", "low", "high", "p_value")
    return {
        "comparison": {key: getattr(gated.comparison, key) for key in keys} if gated.comparison else None,
        "gates": [{"name": gate.name, "status": gate.status, "message": gate.message} for gate in gated.gates],
        "notices": [asdict(notice) for notice in gated.notices],
    }


def _result(evaluation: EvaluationSummary, role: str) -> dict[str, Any]:
    result, loaded = evaluation.results[role], evaluation.setup.policies[role]
    return {
        "checkpoint": {
            **asdict(evaluation.plan.checkpoints[role]),
            "format": loaded.format,
            "device": loaded.device,
            "files": loaded.files,
        },
        **_counts(result),
        "failure_groups": [{"missed": group.missed, "episodes": group.episodes} for group in result.failure_groups],
        "distinct_episodes": result.distinct_episodes,
        "cost": asdict(evaluation.costs[role]) if role in evaluation.costs else None,
    }


def _counts(result: Result) -> dict[str, Any]:
    success = result.success
    return {
        "episodes": len(result.rows),
        "succeeded": success and success.count,
        "rate": success and success.rate,
        "low": success and success.low,
        "high": success and success.high,
        "checks": {name: {"count": rate.count, "n": rate.n} for name, rate in result.checks.items()},
        "endings": result.endings,
        "metrics": {
            name: {"mean": mean.mean, "low": mean.low, "high": mean.high, "n": mean.n, "better": mean.better}
            for name, mean in result.metrics.items()
        },
        "problems": len(result.problems),
        "clipped": result.clipped,
    }
