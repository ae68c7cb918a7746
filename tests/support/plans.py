"""A small plan for tests of the ledger."""

from pytest_policyeval.schema.plan import CheckpointPlan, EvaluationPlan

SIDES = {"policy": CheckpointPlan("new.pt", sha256="a"), "baseline": CheckpointPlan("old.pt", sha256="b")}
PLAN = EvaluationPlan("task", "task", episodes=50, batch=8, seed=0, rules=("rule",), checkpoints=SIDES)
