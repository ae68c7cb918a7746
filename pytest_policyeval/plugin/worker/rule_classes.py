"""Sets up the classes of rules that are judged from a test outside them, as under --last-failed."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import pytest

from pytest_policyeval.base.errors import PolicyEvalError, error_context
from pytest_policyeval.plugin.collection.marker import MarkedNode
from pytest_policyeval.plugin.collection.rules import has_own_fixtures


class RuleClasses:
    """Knows which classes are set up for judging in this process.

    A class with no `teardown_class` stays set up. One that has it is set up only while its rules may run, so that its
    two methods take turns, and no other test finds what the first one did.
    """

    def __init__(self) -> None:
        # pytest has begun these, and has not yet ended those that are open.
        self._entered: set[type] = set()
        self._open: set[type] = set()
        self._set_up_early: set[type] = set()

    def note_test(self, request: pytest.FixtureRequest) -> None:
        """Note the classes that pytest has set up for the running test."""
        for node in request.node.listchain():
            if isinstance(node, pytest.Class) and node.obj not in self._open:
                self._entered.add(node.obj)
                self._open.add(node.obj)
                node.addfinalizer(partial(self._open.discard, node.obj))

    def never_set_up(self, marked: MarkedNode) -> list[type]:
        """Return the rules' classes that await `set_up`."""
        waiting = [cls for cls in _classes_of(marked) if cls not in self._entered | self._set_up_early]
        return [cls for cls in waiting if hasattr(cls, "setup_class") and not hasattr(cls, "teardown_class")]

    def set_up(self, cls: type) -> None:
        self._set_up_early.add(cls)
        _call(cls, "setup_class")

    @contextmanager
    def judging(self, marked: MarkedNode) -> Iterator[None]:
        """Set up, for this context, the rules' classes that have a `teardown_class` and are not open."""
        with ExitStack() as stack:
            for cls in _classes_of(marked):
                if hasattr(cls, "teardown_class") and cls not in self._open:
                    _call(cls, "setup_class")
                    self._open.add(cls)
                    stack.callback(_call, cls, "teardown_class")
                    stack.callback(self._open.discard, cls)
            yield

    def refuse_missing_fixtures(self, marked: MarkedNode, all_have_fixtures: bool) -> None:
        """Raise if a rule's class has fixtures that have not run for it. Only pytest can run those."""
        for rule in marked.rules:
            for cls in rule.inner_classes:
                if cls not in self._entered and (all_have_fixtures or has_own_fixtures(cls)):
                    raise PolicyEvalError(
                        f"the rule {rule.name} is to judge episodes, but the fixtures of {cls.__name__} have not run, "
                        "since none of its rules has in this process. Use a class attribute or a module-scoped "
                        "fixture, or move the marker to that class."
                    )


def set_up_attributes(marked: MarkedNode) -> tuple[str, ...]:
    """Return how the names of values begin that a rule's `setup_class` may make anew, such as a temporary folder."""
    classes = [cls for cls in _classes_of(marked) if hasattr(cls, "setup_class") and not has_own_fixtures(cls)]
    return tuple(f"{cls.__qualname__}." for cls in classes)


def _classes_of(marked: MarkedNode) -> list[type]:
    """Return each class that holds a rule inside the marker's owner, after those around it."""
    return list(dict.fromkeys(cls for rule in marked.rules for cls in rule.inner_classes))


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
