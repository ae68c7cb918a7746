"""This module gives what was tested the form that it has in report.json. A stored baseline is checked in that form."""

from collections import Counter
from dataclasses import asdict
from typing import Any

from pytest_policyeval.results.summary import EvaluationSummary
from pytest_policyeval.schema.plan import ADVERSARY, EvaluationPlan
from pytest_policyeval.schema.setup import Setup

_TASK_FIELDS_LEFT_OUT = (
    "labels",
    "has_stages",
    "has_margins",
    "on_gpu",
    "bounds_from_env",
    "ignores_bounds",
    "push_axes",
)


def tested_json(plan: EvaluationPlan, setup: Setup, episodes: int) -> dict[str, Any]:
    """Return an evaluation's `tested`."""
    task = asdict(setup.task)
    return {
        **{name: value for name, value in task.items() if name not in _TASK_FIELDS_LEFT_OUT},
        "episodes": episodes,
        "batch": plan.batch,
        "seed": plan.seed,
        "seeds": plan.seeding,
        "seed_offset": plan.seed_offset,
        "actions": plan.actions,
        "clip": plan.clip,
        "allow_infinite": plan.allow_infinite,
        "hardware": plan.hardware,
        "spot_check": plan.spot_check,
        "rules": plan.rules,
        "adversary": checkpoint_json(plan, setup, ADVERSARY) if plan.adversary else None,
        "fingerprints": setup.fingerprints,
    }


def checkpoint_json(plan: EvaluationPlan, setup: Setup, role: str) -> dict[str, Any]:
    """Return the record of one player."""
    loaded = setup.policies[role]
    if loaded.stored is not None:
        return {**loaded.stored, "stored_in": plan.players[role].reference}
    return asdict(plan.players[role]) | {
        "format": loaded.format,
        "device": loaded.device,
        "gpu": asdict(loaded.gpu) if loaded.gpu else None,
        "files": loaded.files,
        "server": asdict(loaded.server) if loaded.server else None,
    }


def as_baseline_json(evaluation: EvaluationSummary) -> dict[str, Any]:
    """Return what a later run needs of the policy's episodes, to use them as its baseline, beyond the CSV files."""
    rows = evaluation.policy.rows
    swept = [row for sweep in evaluation.sweeps for result in sweep.policy.results.values() for row in result.rows]
    ((usual_model, _),) = Counter(row.model for row in rows).most_common(1)
    clipped_steps = [row.clipped_steps for row in rows]
    return {
        "has_stages": evaluation.setup.task.has_stages,
        "repeatable": all(row.repeatable for row in rows),
        "bounds": {name: [low, high] for row in rows for name, low, high in row.bounds},
        "usual_model": usual_model,
        "other_models": {row.digest: row.model for row in (*rows, *swept) if row.model != usual_model},
        "clipped_steps": clipped_steps if any(clipped_steps) else [],
    }
