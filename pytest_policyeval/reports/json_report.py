"""report.json. report.schema.json, beside this file, describes it."""

import json
from dataclasses import asdict
from typing import Any

from ..evaluation.summary import EvaluationSummary, RunSummary
from ..records.plan import BASELINE, POLICY
from .advice import next_steps

SCHEMA_VERSION = 1


def report_json(run: RunSummary) -> str:
    report = {
        "schema_version": SCHEMA_VERSION,
        "run_id": run.run_id,
        "passed": run.passed,
        "evaluations": [_evaluation(evaluation) for evaluation in run.evaluations],
        "suites": [],
        "versions": run.versions,
    }
    return json.dumps(report, indent=2, allow_nan=False) + "\n"


def _evaluation(evaluation: EvaluationSummary) -> dict[str, Any]:
    plan = evaluation.plan
    return {
        "name": plan.name,
        "task": plan.task,
        "split": plan.split,
        "tested": {
            **asdict(evaluation.setup.task),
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
        "comparison": asdict(evaluation.comparison) if evaluation.comparison else None,
        "gates": [{"name": gate.name, "status": gate.status, "message": gate.message} for gate in evaluation.gates],
        "notices": [asdict(notice) for notice in evaluation.notices],
        "next": [asdict(step) for step in next_steps(evaluation)],
        "recordings": [asdict(recording) for recording in evaluation.recordings],
    }


def _result(evaluation: EvaluationSummary, role: str) -> dict[str, Any]:
    result, loaded = evaluation.results[role], evaluation.setup.policies[role]
    success = result.success
    return {
        "checkpoint": {
            **asdict(evaluation.plan.checkpoints[role]),
            "format": loaded.format,
            "device": loaded.device,
            "files": loaded.files,
        },
        "episodes": len(result.rows),
        "succeeded": success and success.count,
        "rate": success and success.rate,
        "low": success and success.low,
        "high": success and success.high,
        "checks": {name: {"count": rate.count, "n": rate.n} for name, rate in result.checks.items()},
        "endings": result.endings,
        "failure_groups": [{"missed": group.missed, "episodes": group.episodes} for group in result.failure_groups],
        "metrics": {
            name: {"mean": mean.mean, "low": mean.low, "high": mean.high, "n": mean.n}
            for name, mean in result.metrics.items()
        },
        "problems": len(result.problems),
        "distinct_episodes": result.distinct_episodes,
        "clipped": result.clipped,
    }
