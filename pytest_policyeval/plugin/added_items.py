"""Items that stand in no file, such as the gates that flags and ini settings ask for."""

import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pytest

from ..records.errors import PolicyEvalError
from ..records.levels import fewest_pairs
from ..records.plan import BASELINE, VERIFY_GATE
from ..tasks.simulation import Task
from .marker import id_text
from .planning import Group, Planned, Target

_GATING = ("require_success", "fail_if_worse", "tolerance")


class AddedItem(pytest.Function):
    """`action` is given the `evaluation` fixture of a target, or the `suite` fixture of a group."""

    subject: Target | Group

    @classmethod
    def of(cls, subject: Target | Group, name: str, action: Callable[[Any], object]) -> "AddedItem":
        fixture = "evaluation" if isinstance(subject, Target) else "suite"

        @pytest.mark.usefixtures(fixture)
        def run(instance: object = None) -> None:
            action(item.funcargs[fixture])

        node = subject.scope.node
        function = types.MethodType(run, node.obj()) if isinstance(node, pytest.Class) else run
        item = cls.from_parent(node, name=name, callobj=function)
        item.subject = subject
        return item

    def reportinfo(self) -> tuple[Any, int | None, str]:
        return self.path, 0, self.name


class VerifyItem(AddedItem):
    """`--policy-verify` for one evaluation. It reads none of the episodes that count."""


def verify_gate(target: Target) -> AddedItem:
    return VerifyItem.of(target, f"{VERIFY_GATE}-{target.id_prefix}"[:-1], lambda _: None)


def asks_for_gates(values: Mapping[str, Any]) -> bool:
    return any(key in values for key in _GATING)


def evaluation_gates(planned: Planned, values: Mapping[str, Any], pooled: bool) -> list[AddedItem]:
    """Refuses now what would otherwise be found out after the episodes. With `pooled`, its suite is compared too."""
    target, plan = planned.target, planned.plan
    tolerance, task = values.get("tolerance"), target.scope.tasks[target.task]
    comparing = "--fail-if-worse" if "fail_if_worse" in values else "--policy-tolerance" if tolerance else None
    if comparing and BASELINE not in plan.checkpoints:
        raise PolicyEvalError(f"{comparing} needs a baseline for {plan.name}. Give one with --compare=old.pt.")
    if asks_for_gates(values) and not plan.rules and isinstance(task, Task) and not task._may_have_margins:
        raise PolicyEvalError(
            f"{plan.name} has no success rule to gate on. Add a test marked @pytest.mark.success_rule."
        )
    actions: dict[str, Callable[[Any], object]] = {}
    if "require_success" in values:
        actions["require-success"] = lambda evaluation: evaluation.require_success(values["require_success"])
    # Too few episodes to fail alone still count in the pool.
    if comparing and not (pooled and plan.episodes < fewest_pairs(plan.level)):
        actions[comparing[2:]] = lambda evaluation: evaluation.require_not_worse(tolerance=tolerance)
    suffix = f"-{prefix[:-1]}" if (prefix := target.id_prefix) else ""
    return [AddedItem.of(target, name + suffix, action) for name, action in actions.items()]


def pools(values: Mapping[str, Any], targets: Sequence[Target]) -> bool:
    """A small loss on every task shows only in the pool. Tasks that are each within a tolerance are so together."""
    return "fail_if_worse" in values and "tolerance" not in values and len(targets) > 1


def suite_gate(group: Group) -> AddedItem:
    name = "fail-if-worse-suite" + (f"-vs-{id_text(group.opponent)}" if group.opponent else "")
    return AddedItem.of(group, name, lambda suite: suite.require_not_worse())
