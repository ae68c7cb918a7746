"""Items that stand in no file, such as the gates that flags and ini settings ask for."""

import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import methodcaller
from typing import Any

import pytest

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.schema.plan import BASELINE, VERIFY_GATE
from pytest_policyeval.schema.significance import fewest_pairs
from pytest_policyeval.tasks.protocol import Task

from .marker import id_text
from .targets import Group, Planned, Target

_REQUIRE_SUCCESS, _FAIL_IF_WORSE, _TOLERANCE = "require-success", "fail-if-worse", "policy-tolerance"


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


@dataclass(frozen=True)
class AskedGates:
    """The gates that flags and ini settings ask for."""

    require_success: float | None
    # Gate's name -> its tolerance, or None for the gate that fails on any clear loss.
    comparisons: Mapping[str, float | None]
    verify: bool

    @classmethod
    def of(cls, flags: Mapping[str, Any], ini: Mapping[str, Any]) -> "AskedGates":
        values = {**ini, **flags}
        tolerance = values.get("tolerance")
        comparisons: dict[str, float | None] = {}
        if "fail_if_worse" in flags and "tolerance" not in flags:
            # A setting must not soften a flag. Its own gate stays, too.
            comparisons[_FAIL_IF_WORSE] = None
        elif "fail_if_worse" in values:
            comparisons[_FAIL_IF_WORSE] = tolerance
        if tolerance is not None and tolerance not in comparisons.values():
            comparisons[_TOLERANCE] = tolerance
        return cls(values.get("require_success"), comparisons, "verify" in values)

    @property
    def judge_the_policy(self) -> bool:
        return self.require_success is not None or bool(self.comparisons)

    def pool(self, targets: Sequence[Target]) -> bool:
        """Say whether the targets are also compared together, since a small loss on every task shows only there.

        Tasks that are each within a tolerance are so together.
        """
        return None in self.comparisons.values() and len(targets) > 1


def is_added_gate(name: str) -> bool:
    return name.startswith((_REQUIRE_SUCCESS, _FAIL_IF_WORSE, _TOLERANCE, VERIFY_GATE))


def evaluation_gates(planned: Planned, asked: AskedGates, pooled: bool) -> list[AddedItem]:
    """Refuses now what would otherwise be found out after the episodes. With `pooled`, its suite is compared too."""
    target, plan = planned.target, planned.plan
    task = target.scope.tasks[target.task]
    if asked.comparisons and BASELINE not in plan.checkpoints:
        flag = f"--{next(iter(asked.comparisons))}"
        raise PolicyEvalError(f"{flag} needs a baseline for {plan.name}. Give one with --compare=old.pt.")
    if asked.judge_the_policy and not plan.rules and isinstance(task, Task) and not task._may_have_margins:
        raise PolicyEvalError(
            f"{plan.name} has no success rule to gate on. Add a test marked @pytest.mark.success_rule."
        )
    actions: dict[str, Callable[[Any], object]] = {}
    if asked.require_success is not None:
        actions[_REQUIRE_SUCCESS] = methodcaller("require_success", asked.require_success)
    for name, tolerance in asked.comparisons.items():
        # Too few episodes to fail alone still count in the pool.
        if not (pooled and tolerance is None and plan.episodes < fewest_pairs(plan.level)):
            actions[name] = methodcaller("require_not_worse", tolerance=tolerance)
    suffix = f"-{prefix[:-1]}" if (prefix := target.id_prefix) else ""
    return [AddedItem.of(target, name + suffix, action) for name, action in actions.items()]


def suite_gate(group: Group) -> AddedItem:
    name = f"{_FAIL_IF_WORSE}-suite" + (f"-vs-{id_text(group.opponent)}" if group.opponent else "")
    return AddedItem.of(group, name, lambda suite: suite.require_not_worse())
