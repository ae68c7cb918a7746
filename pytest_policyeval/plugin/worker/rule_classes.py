"""Refuses to judge by a rule that reads what its class sets up, while pytest does not have that class set up.

That happens if the marker is outside the class, and a gate needs episodes before or after the class's own tests.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import pytest

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.plugin.collection.marker import MarkedNode
from pytest_policyeval.plugin.collection.rules import autouse_fixtures, members_of, used_fixtures

from .code_names import names_read, names_written, names_written_at_teardown

_CURE = "Move the marker to that class, or use a class attribute or a module-scoped fixture."


class _Dependence(NamedTuple):
    """The names that a rule reads, and that one of its classes writes."""

    rule: str
    cls: type
    at_setup: set[str]
    at_teardown: set[str]


class RuleClasses:
    """Follows which classes pytest has set up in this process.

    Args:
        common_fixtures: Returns the functions of the class-scoped fixtures that all of a marker's tests have.
    """

    def __init__(self, common_fixtures: Callable[[MarkedNode], Sequence[Any]]) -> None:
        self._common_fixtures = common_fixtures
        self._begun: set[type] = set()
        # Those that have begun, and not ended.
        self._open: set[type] = set()
        self._dependences: dict[MarkedNode, list[_Dependence]] = {}

    def note_test(self, request: pytest.FixtureRequest) -> None:
        """Note the classes that pytest has set up for the running test."""
        for node in request.node.listchain():
            if isinstance(node, pytest.Class) and node.obj not in self._open:
                self._begun.add(node.obj)
                self._open.add(node.obj)
                node.addfinalizer(partial(self._open.discard, node.obj))

    def refuse_if_not_set_up(self, marked: MarkedNode) -> None:
        """Raise an error unless the marker's rules would now judge as they do in their own tests."""
        for rule, cls, at_setup, at_teardown in self._dependences_of(marked):
            if cls in self._open:
                continue
            if cls in self._begun:
                if at_teardown:
                    raise _refusal(rule, f"it reads {min(at_teardown)}, which {cls.__name__} has torn down")
            elif at_setup:
                raise _refusal(rule, f"it reads {min(at_setup)}, which {cls.__name__} has not set up in this process")
            elif used_fixtures(cls):
                raise _refusal(rule, f"the fixtures of {cls.__name__} have not run in this process")

    def set_up_names(self, marked: MarkedNode) -> set[str]:
        """Return the names that the marker's rules read, and whose values come and go with their classes."""
        return {name for each in self._dependences_of(marked) for name in each.at_setup | each.at_teardown}

    def _dependences_of(self, marked: MarkedNode) -> list[_Dependence]:
        if marked not in self._dependences:
            found = []
            for rule in marked.rules:
                members = members_of(rule.holder)
                for cls in rule.inner_classes:
                    read = names_read(members[rule.path[-1]], members)
                    at_setup, at_teardown = _written_by_class(cls, self._common_fixtures(marked))
                    found.append(_Dependence(rule.name, cls, read & at_setup, read & at_teardown))
            self._dependences[marked] = found
        return self._dependences[marked]


def _written_by_class(cls: type, common_fixtures: Sequence[Any]) -> tuple[set[str], set[str]]:
    """Return the names that are written as a class is set up, and as it is torn down."""
    members = members_of(cls)
    at_setup = names_written(members.get("setup_class"), members)
    at_teardown = names_written(members.get("teardown_class"), members)
    for fixture in (*autouse_fixtures(cls), *common_fixtures):
        at_setup |= names_written(fixture, members)
        at_teardown |= names_written_at_teardown(fixture)
    return at_setup, at_teardown


def _refusal(rule: str, reason: str) -> PolicyEvalError:
    return PolicyEvalError(f"the rule {rule} is to judge episodes, but {reason}. {_CURE}")
