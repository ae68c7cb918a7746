"""Keeps one item of a rule's class in a run that deselects them all.

The rule judges in any case. pytest sets its class up only for an item, and only then can what that changes be seen.
"""

from collections.abc import Callable, Iterator, Sequence

import pytest

from pytest_policyeval.plugin.keys import COLLECTED

from .rules import RuleDefinition
from .targets import Target
from .views import view_of


def missing_class_items(
    targets: Sequence[Target], selected: Sequence[pytest.Item], read_by: Callable[[pytest.Item], list[Target]]
) -> Iterator[tuple[Target, pytest.Item]]:
    """Yield a rule's first item for each class inside a marker in which no selected item reads an evaluation."""
    needed = [(target, rule) for target in targets for rule in target.marked.rules if rule.inner_classes]
    if not needed:
        return
    present = {(target, getattr(item, "cls", None)) for item in selected for target in read_by(item)}
    for target, rule in needed:
        if (target, rule.holder) not in present and (item := _first_item(rule, target)):
            present.add((target, rule.holder))
            yield target, item


def _first_item(rule: RuleDefinition, target: Target) -> pytest.Item | None:
    """Return None if the class could not be collected."""
    nodes = _children(target.marked.node)
    for name in rule.path[:-1]:
        classes = [node for node in nodes if isinstance(node, pytest.Class) and node.name == name]
        nodes = [child for cls in classes for child in _children(cls)]
    for node in nodes:
        if isinstance(node, pytest.Item) and (view := view_of(node)) and view.target == target:
            return node
    return None


def _children(collector: pytest.Collector) -> Sequence[pytest.Item | pytest.Collector]:
    if COLLECTED not in collector.stash:
        # pytest passes over the classes that a node id on the command line does not name.
        collector.ihook.pytest_make_collect_report(collector=collector)
    return collector.stash[COLLECTED]
