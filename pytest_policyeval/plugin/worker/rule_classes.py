"""Sets up the classes of rules that are judged from a test outside them, as under --last-failed."""

import inspect
from functools import partial
from typing import Any

import pytest

from pytest_policyeval.base.errors import PolicyEvalError, error_context
from pytest_policyeval.plugin.collection.fixture_scopes import SharedFixtures
from pytest_policyeval.plugin.collection.marker import MarkedNode
from pytest_policyeval.plugin.collection.rules import has_own_fixtures


class RuleClasses:
    """Knows which classes have been set up for judging in this process."""

    def __init__(self) -> None:
        self._prepared: set[type] = set()
        self._entered: set[type] = set()

    def prepare(self, request: pytest.FixtureRequest, marked: MarkedNode) -> None:
        """Call the `setup_class` of each rule's class, unless pytest has."""
        running = {node.obj for node in request.node.listchain() if isinstance(node, pytest.Class)}
        self._entered |= running
        self._prepared |= running
        for cls in (cls for rule in marked.rules for cls in rule.inner_classes):
            if cls not in self._prepared:
                self._prepared.add(cls)
                _call(cls, "setup_class")
                request.config.add_cleanup(partial(_call, cls, "teardown_class"))

    def refuse_missing_fixtures(self, marked: MarkedNode, shared: SharedFixtures) -> None:
        """Raise if a rule's class has fixtures that have not run for it. Only pytest can run those."""
        for rule in marked.rules:
            for cls in rule.inner_classes:
                if cls not in self._entered and (has_own_fixtures(cls) or shared.may_write_to_classes):
                    raise PolicyEvalError(
                        f"the rule {rule.name} is to judge episodes, but the fixtures of {cls.__name__} have not run, "
                        "since none of its rules has in this process. Use a class attribute or a module-scoped "
                        "fixture, or move the marker to that class."
                    )


def _call(cls: type, name: str) -> None:
    """Call it as pytest does, with the class if it takes an argument."""
    method: Any = getattr(cls, name, None)
    if method is None:
        return
    with error_context(f"{cls.__name__}.{name} broke"):
        if inspect.signature(method).parameters:
            method(cls)
        else:
            method()
