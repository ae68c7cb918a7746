"""Gives a stored evaluation the plan and the setup that it ran with, as far as its report has them."""

from dataclasses import fields
from typing import Any

from pytest_policyeval import vary
from pytest_policyeval.schema.conditions.base import Condition
from pytest_policyeval.schema.conditions.sweep import SweepPlan
from pytest_policyeval.schema.plan import ADVERSARY, POLICY, SHARED, CheckpointPlan, EvaluationPlan
from pytest_policyeval.schema.setup import Bank, GpuArithmetic, PolicySetup, ServerSetup, Setup, TaskSetup

from .format import StoredSweep
from .read import StoredEvaluation


def plan_of(stored: StoredEvaluation) -> EvaluationPlan:
    """Return the plan, with the policy as its only side."""
    record, tested = stored.record, stored.record.tested
    adversary = tested.get("adversary")
    described = record.conditions
    return EvaluationPlan(
        name=record.name,
        task=record.task,
        split=record.split,
        episodes=len(stored.rows),
        batch=tested["batch"],
        seed=tested["seed"],
        rules=tuple(tested["rules"]),
        checkpoints={POLICY: _checkpoint(record.result.checkpoint)},
        adversary=None if adversary is None else _checkpoint(adversary),
        actions=tested["actions"],
        seeding=tested.get("seeds", SHARED),
        clip=tested.get("clip"),
        allow_infinite=tested.get("allow_infinite", False),
        spot_check=False,
        hardware=tested.get("hardware", False),
        conditions={name: _condition(each) for name, each in described.items()},
        fixed={name: each["fixed"] for name, each in described.items() if each["fixed"] is not None},
    )


def setup_of(stored: StoredEvaluation) -> Setup:
    record, tested = stored.record, stored.record.tested
    task = TaskSetup(
        **{key: tested[key] for key in ("source", "engine", "dt", "max_steps", "model_sha256")},
        has_stages=record.as_baseline is not None and record.as_baseline.has_stages,
        has_margins=any(row.safe is not None for row in stored.rows),
        bank=Bank(**tested["bank"]) if tested.get("bank") else None,
        labels=record.labels,
        reuses_envs=tested.get("reuses_envs", False),
        warp_deterministic=tested.get("warp_deterministic"),
    )
    players = {POLICY: record.result.checkpoint, ADVERSARY: tested.get("adversary")}
    policies = {role: _loaded(each) for role, each in players.items() if each is not None}
    return Setup(task, policies, tested.get("fingerprints", {}))


def sweep_plan_of(sweep: StoredSweep) -> SweepPlan:
    return SweepPlan(sweep.name, tuple(sweep.values), sweep.episodes, sweep.others)


def _checkpoint(stated: dict[str, Any]) -> CheckpointPlan:
    return CheckpointPlan(**{each.name: stated[each.name] for each in fields(CheckpointPlan) if each.name in stated})


def _loaded(stated: dict[str, Any]) -> PolicySetup:
    server = ServerSetup(**stated["server"]) if stated.get("server") else None
    gpu = None
    if settings := stated.get("gpu"):
        gpu = GpuArithmetic(settings["tf32"], settings["kernel_search"])
    return PolicySetup(stated["format"], stated["device"], stated["files"], server=server, gpu=gpu)


def _condition(described: dict[str, Any]) -> Condition:
    kind = getattr(vary, described["kind"])
    condition: Condition = kind(**{each.name: described[each.name] for each in fields(kind) if each.init})
    return condition
