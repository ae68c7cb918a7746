"""Refuses to judge by a rule that needs what its class sets up, while pytest does not have that class set up.

That happens if the marker is outside the class, and a gate needs episodes before or after the class's own tests.
`TaskChanges` sees what a setup does to plain values. This module reads the setup's code, which refuses sooner, and
covers the values inside a library's objects.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import pytest

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.plugin.collection.fixture_scopes import SharedFixtures
from pytest_policyeval.plugin.collection.marker import MarkedNode
from pytest_policyeval.plugin.collection.rules import RuleDefinition, autouse_fixtures, members_of
from pytest_policyeval.plugin.collection.targets import Planned

from .code_names import names_read, names_written, names_written_at_teardown

_CURE = "Move the marker to that class, or use a class attribute or a module-scoped fixture."


class _Dependence(NamedTuple):
    """The names that a rule reads, and that one of its classes writes."""

    rule: str
    cls: type
    at_setup: set[str]
    at_teardown: set[str]


class RuleClasses:
    """Follows which classes pytest has set up in this process. `common` has the fixtures of all a marker's tests."""

    def __init__(self, common: Mapping[MarkedNode, set[str]], fixtures: SharedFixtures) -> None:
        self._common = common
        self._fixtures = fixtures
        self._begun: set[type] = set()
        # Those that have begun, and not ended.
        self._open: set[type] = set()
        self._dependences: dict[MarkedNode, list[_Dependence]] = {}
        # Each class with the evaluations that have had a test in it.
        self._visited: set[tuple[type, Planned]] = set()

    def note_test(self, request: pytest.FixtureRequest) -> None:
        """Note the classes that pytest has set up for the running test."""
        for node in request.node.listchain():
            if isinstance(node, pytest.Class) and node.obj not in self._open:
                self._begun.add(node.obj)
                self._open.add(node.obj)
                node.addfinalizer(partial(self._open.discard, node.obj))

    def is_first_in_its_class(self, item: pytest.Function, planned: Planned) -> bool:
        """Say whether a test is in a rule's class, and is the evaluation's first there. Call this once for each."""
        holders = [rule.holder for rule in planned.target.marked.rules]
        if item.cls not in holders or (item.cls, planned) in self._visited:
            return False
        self._visited.add((item.cls, planned))
        return True

    def closed(self, marked: MarkedNode) -> set[type]:
        """Return the classes of the marker's rules that are not set up now."""
        return {each.cls for each in self._dependences_of(marked)} - self._open

    def names_of_closed(self, marked: MarkedNode) -> set[str]:
        """Return the names that the marker's rules read, and whose values come and go with those classes."""
        closed = [each for each in self._dependences_of(marked) if each.cls not in self._open]
        return {name for each in closed for name in each.at_setup | each.at_teardown}

    def refuse_if_not_set_up(self, marked: MarkedNode) -> None:
        """Raise an error if a rule reads a name that its class writes, and would now be judged without that."""
        for rule, cls, at_setup, at_teardown in self._dependences_of(marked):
            if cls in self._open:
                continue
            if cls in self._begun:
                if at_teardown:
                    raise _refusal(rule, f"it reads {min(at_teardown)}, which {cls.__name__} has torn down")
            elif at_setup:
                raise _refusal(rule, f"it reads {min(at_setup)}, which {cls.__name__} has not set up in this process")

    def _dependences_of(self, marked: MarkedNode) -> list[_Dependence]:
        if marked not in self._dependences:
            found = []
            for rule in marked.rules:
                for cls in rule.inner_classes:
                    # TaskChanges tells one environment variable from another.
                    read = _read_by(rule) - {"environ"}
                    at_setup, at_teardown = self._written_by(cls, marked)
                    found.append(_Dependence(rule.name, cls, read & at_setup, read & at_teardown))
            self._dependences[marked] = found
        return self._dependences[marked]

    def _written_by(self, cls: type, marked: MarkedNode) -> tuple[set[str], set[str]]:
        """Return the names that are written as a class is set up, and as it is torn down."""
        members = members_of(cls)
        fixtures = self._fixtures_of(cls, marked)
        setups = [names_written(each, members) for each in (*_methods(cls, "setup_class"), *fixtures)]
        teardowns = [names_written(each, members) for each in _methods(cls, "teardown_class")]
        return set().union(*setups), set().union(*teardowns, *map(names_written_at_teardown, fixtures))

    def _fixtures_of(self, cls: type, marked: MarkedNode) -> list[Any]:
        """Return a class's autouse fixtures, and those of all tests that do more for a test in a class."""
        common = self._common.get(marked, ())
        return [*autouse_fixtures(cls), *self._fixtures.writing_to_classes(common)]


def refuse_set_up_instance(item: pytest.Function, marked: MarkedNode) -> None:
    """Raise an error if a test's fixtures gave `self` an attribute that a rule of its class reads."""
    attributes = getattr(item.instance, "__dict__", {})
    if not attributes:
        return
    for rule in marked.rules:
        if rule.holder is item.cls and (names := _read_by(rule) & attributes.keys()):
            raise PolicyEvalError(
                f"a fixture sets self.{min(names)} for each test, but the rule {rule.name} is judged outside any test "
                "and would not see it. Use a class attribute, or a module-scoped fixture."
            )


def _read_by(rule: RuleDefinition) -> set[str]:
    members = members_of(rule.holder)
    return names_read(members[rule.path[-1]], members)


def _methods(cls: type, name: str) -> list[Any]:
    """Return a method, and those that it overrides and may call."""
    return [vars(base)[name] for base in cls.__mro__ if name in vars(base)]


def _refusal(rule: str, reason: str) -> PolicyEvalError:
    return PolicyEvalError(f"the rule {rule} is to judge episodes, but {reason}. {_CURE}")
