"""Items that stand in no file, such as the gates that flags and ini settings ask for."""

import types
from collections.abc import Callable
from typing import Any

import pytest

from pytest_policyeval.run.asked_gates import SUITE_GATE, AskedGates, GateFunction, is_asked_gate
from pytest_policyeval.schema.plan import VERIFY_GATE

from .marker import MarkedNode, id_text
from .targets import Group, Planned, Target


class AddedItem(pytest.Function):
    """An item that calls a function with the `evaluation` fixture of a target, or the `suite` fixture of a group."""

    subject: Target | Group
    # One of these is the subject.
    target: Target | None = None
    group: Group | None = None

    @classmethod
    def of(cls, subject: Target | Group, name: str, action: GateFunction) -> "AddedItem":
        fixture = "suite"
        if isinstance(subject, Target):
            fixture = "evaluation"
        return cls._calling(subject, name, fixture, action)

    @classmethod
    def with_request(cls, target: Target, name: str, action: Callable[[pytest.FixtureRequest], object]) -> "AddedItem":
        """Return an item that needs no planned evaluation, since it only asks for fixtures."""
        return cls._calling(target, name, "request", action)

    @classmethod
    def _calling(cls, subject: Target | Group, name: str, fixture: str, action: GateFunction) -> "AddedItem":
        @pytest.mark.usefixtures(fixture)
        def run(instance: object = None) -> None:
            action(item.funcargs[fixture])

        node = subject.marked.node
        function: Callable[..., None] = run
        if isinstance(node, pytest.Class):
            function = types.MethodType(run, node.obj())
        item = cls.from_parent(node, name=name, callobj=function)
        item.subject = subject
        if isinstance(subject, Target):
            item.target = subject
        else:
            item.group = subject
        return item

    def reportinfo(self) -> tuple[Any, int | None, str]:
        return self.path, 0, self.name


class VerifyItem(AddedItem):
    """`--policy-verify` for one evaluation. It reads none of the episodes that count."""


def verify_gate(target: Target) -> AddedItem:
    return VerifyItem.of(target, _item_name(VERIFY_GATE, target), lambda _: None)


def evaluation_gates(planned: Planned, asked: AskedGates, pooled: bool) -> list[AddedItem]:
    """Return the items of one evaluation's gates. With `pooled`, its suite is gated too."""
    target = planned.target
    may_have_margins = target.marked.task_may_have_margins(target.task)
    gates = asked.for_evaluation(planned.plan, may_have_margins=may_have_margins, pooled=pooled)
    return [AddedItem.of(target, _item_name(name, target), gate) for name, gate in gates.items()]


def suite_gate(group: Group) -> AddedItem:
    name = SUITE_GATE
    if group.adversary:
        name += f"-vs-{id_text(group.adversary)}"
    return AddedItem.of(group, name, lambda suite: suite.require_not_worse())


def failed_last_time(config: pytest.Config, marked: MarkedNode) -> bool:
    """Say whether `--last-failed` is to repeat one of these gates, which pytest itself cannot find in the file."""
    if not config.getoption("lf", False):
        return False
    for node_id in config.cache.get("cache/lastfailed", {}):
        parent, _, name = node_id.rpartition("::")
        if parent == marked.node.nodeid and is_asked_gate(name):
            return True
    return False


def _item_name(gate: str, target: Target) -> str:
    return f"{gate}-{target.id_prefix}".removesuffix("-")
