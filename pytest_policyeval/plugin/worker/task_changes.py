"""This module refuses a test that changes a task, a rule or a policy.

Such a test would read episodes that ran without its change.
"""

import json
import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import pytest

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.plugin.collection.rules import RuleDefinition, members_of
from pytest_policyeval.plugin.collection.targets import Planned
from pytest_policyeval.policies.references.resolve import AgreeOnValue
from pytest_policyeval.tasks.protocol import Task

from .code_names import names_read, optional_names_read
from .task_values import read_values

_Values = dict[str, str]
# pytest gives each test and each worker another temporary folder.
_TEMPORARY = re.compile(r"[/\\]pytest-of-|[/\\]popen-gw\d")


class _Fixture(NamedTuple):
    name: str
    # The test class that it was set up for, if it is class-scoped.
    cls: type | None


@dataclass(frozen=True)
class Reader:
    """A test, as it is about to read an evaluation's episodes or to have some judged."""

    judges: bool
    # The values of the task's and the rules' fixtures.
    fixtures: Mapping[str, Any]
    # The names of those fixtures and of all that they need, which every process sets up.
    everywhere: Container[str]
    # If it is the item of a rule in a class, that class.
    rule_class: type | None
    # The rules' classes inside the marker that are not set up now, and the names that their code writes.
    other_classes: set[type]
    names_of_other_classes: set[str]


class TaskChanges:
    """This watches the values that an evaluation depends on, for changes that tests make.

    Each process compares the values with those that it saw last.
    Processes may differ in a value for good reason, so they compare only what their tests have changed.
    """

    def __init__(self, agree: AgreeOnValue) -> None:
        self._agree = agree
        # By evaluation.
        self._last: dict[str, _Values] = {}
        self._agreed: dict[str, str] = {}
        self._fixtures: dict[str, dict[str, Any]] = {}
        # The values before the running test's own fixtures were set up.
        self._at_start: dict[Planned, _Values] = {}
        # For each fixture that only some of the tests have, the values before it changed them.
        self._before_fixtures: dict[Planned, dict[_Fixture, _Values]] = {}
        # The values that a rule's class changes anew for each of its tests.
        self._of_classes: dict[tuple[Planned, type], set[str]] = {}
        # The names of the values that running the episodes changes, such as counters.
        self._volatile: set[str] = set()

    def test_starts(self, item: pytest.Item, evaluations: Iterable[Planned]) -> None:
        """Note the values as a test starts.

        Call this before each of the test's own fixtures is set up. Only the first call counts.
        """
        if self._at_start:
            return
        arguments = getattr(item, "funcargs", {})
        for planned in evaluations:
            names = planned.target.marked.fixtures & arguments.keys()
            self._note_fixtures(planned, {name: arguments[name] for name in names})
            self._at_start[planned] = self._read(planned)

    def test_ends(self) -> None:
        """Forget the values that the test started with."""
        self._at_start = {}

    @contextmanager
    def shared_fixture(self, request: pytest.FixtureRequest, varied: Sequence[Planned]) -> Iterator[None]:
        """Do not hold the running test responsible for what a fixture of wider scope changes.

        Args:
            request: The fixture's own request.
            varied: The evaluations in which only some tests get that change. For those it does count.
        """
        before = {planned: self._read(planned) for planned in (*self._at_start, *varied)}
        fixture = _Fixture(str(request.fixturename), getattr(request.node, "cls", None))
        yield
        for planned, values in before.items():
            after = self._read(planned)
            for key in self._differing(values, after):
                if planned in varied:
                    self._before_fixtures.setdefault(planned, {}).setdefault(fixture, {}).setdefault(key, values[key])
                if planned in self._at_start:
                    self._at_start[planned][key] = after[key]

    def confirm(self, planned: Planned, reader: Reader) -> None:
        """Raise an error unless the values are those with which the episodes run."""
        self._note_fixtures(planned, reader.fixtures)
        now = self._read(planned)
        at_start = dict(self._at_start.get(planned, now))
        if reader.rule_class is not None:
            self._of_classes.setdefault((planned, reader.rule_class), set()).update(self._differing(at_start, now))
        for fixture, values in reversed(self._before_fixtures.get(planned, {}).items()):
            if fixture.name not in reader.everywhere:
                at_start |= values
        if reader.other_classes and not reader.judges:
            # The episodes were judged while the rules' classes were set up, and may be read after that.
            left = self._left_to_classes(planned, reader, now)
            now = {key: text for key, text in now.items() if key not in left}
        last = self._last.setdefault(planned.plan.name, now)
        if changed := self._differing(last, now):
            raise _changed(planned, changed[0], last[changed[0]], now[changed[0]])
        last.update(now)
        self._compare_with_other_processes(planned, at_start, now)

    def _left_to_classes(self, planned: Planned, reader: Reader, now: _Values) -> set[str]:
        """Return the values that come and go with the classes that the reader is outside of, and with nothing else."""
        keys = {key for key in now if _has_name(key, reader.names_of_other_classes)}
        for cls in reader.other_classes:
            keys |= self._of_classes.get((planned, cls), set())
        changed_otherwise = set(self._differing(self._at_start.get(planned, now), now))
        for fixture, values in self._before_fixtures.get(planned, {}).items():
            if fixture.cls in reader.other_classes:
                keys.update(values)
            elif fixture.name not in reader.everywhere:
                changed_otherwise.update(values)
        return keys - changed_otherwise

    def _compare_with_other_processes(self, planned: Planned, at_start: _Values, now: _Values) -> None:
        """Raise unless this test made the same changes as the first test to read the evaluation."""
        name = planned.plan.name
        edits = {key: now[key] for key in self._differing(at_start, now)}
        if name not in self._agreed:
            self._agreed[name] = self._agree(f"what tests change in {name}", json.dumps(edits))
        agreed = json.loads(self._agreed[name])
        for key in {**agreed, **edits}:
            then = agreed.get(key, at_start.get(key))
            if key in now and key not in self._volatile and then != now[key]:
                raise _changed(planned, key, then, now[key])

    @contextmanager
    def running(self, planned: Planned) -> Iterator[None]:
        """Ignore from now on any value that changes in this context, in which the episodes run."""
        before = self._read(planned)
        yield
        after = self._read(planned)
        self._volatile.update(self._differing(before, after))
        # Values may be new, such as those of a module that the episodes imported.
        new = {key: text for key, text in after.items() if key not in before}
        self._last.get(planned.plan.name, {}).update(new)

    def _note_fixtures(self, planned: Planned, fixtures: Mapping[str, Any]) -> None:
        known = self._fixtures.setdefault(planned.plan.name, {})
        # Tests in another order may have torn a module's fixtures down and made new ones.
        if any(known.get(name, value) is not value for name, value in fixtures.items()):
            self._last.pop(planned.plan.name, None)
        known.update(fixtures)

    def _differing(self, before: _Values, after: _Values) -> list[str]:
        return [key for key, text in after.items() if before.get(key, text) != text and key not in self._volatile]

    def _read(self, planned: Planned) -> _Values:
        marked = planned.target.marked
        name = planned.plan.name
        task = marked.tasks[planned.target.task]
        roots: dict[str, object] = {}
        if isinstance(task, Task):
            roots[name] = task
        for rule in marked.rules:
            roots[f"the rule {rule.name}"] = getattr(rule.holder, rule.path[-1])
            if isinstance(rule.holder, type):
                roots |= _class_attributes(rule)
        roots |= {f"the {role}": source.policy for role, source in planned.sources.items()}
        roots |= {f"the fixture {key}": value for key, value in self._fixtures.get(name, {}).items()}
        return {key: text for key, text in read_values(roots).items() if not _TEMPORARY.search(text)}


def _class_attributes(rule: RuleDefinition) -> dict[str, object]:
    """Return those that a rule in a class reads. The others may be its gates' own."""
    members = members_of(rule.holder)
    function = members[rule.path[-1]]
    names = (names_read(function, members) & members.keys()) | optional_names_read(function, members)
    return {f"{rule.holder.__qualname__}.{name}": members.get(name) for name in sorted(names)}


def _has_name(key: str, names: set[str]) -> bool:
    """Say whether a value is, or is part of, one of those that have these names."""
    return not names.isdisjoint(re.findall(r"\.(\w+)", key))


def _changed(planned: Planned, key: str, then: str | None, now: str) -> PolicyEvalError:
    message = (
        f"the task, a rule or a policy of {planned.plan.name} changed after its episodes ran: {key} was {then!s:.60}, "
        f"and is now {now:.60}. An evaluation is simulated once for all of its tests, so a test cannot vary it. Give "
        "the marker a task for each case, as in task={'calm': Walk(wind=0), 'windy': Walk(wind=5)}."
    )
    if any(rule.inner_classes for rule in planned.target.marked.rules):
        message += " If a rule's class sets that value up, move the marker to that class."
    return PolicyEvalError(message)
