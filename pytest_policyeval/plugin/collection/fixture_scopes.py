"""This module sets up the fixtures that tasks and rules take.

Any test may be the first to ask for a batch, so every test must get the same values.
"""

import inspect
from collections.abc import Container, Iterable
from typing import Any

import pytest

from pytest_policyeval.base.errors import PolicyEvalError, error_context

from .marker import MarkedNode

_CURE = 'Tasks and rules take only unparametrized fixtures with scope="module" or scope="session".'
_TEST_CLASS = frozenset({"cls", "instance"})


class SharedFixtures:
    """This plugin notes how each fixture was defined, as pytest sets it up."""

    def __init__(self) -> None:
        self._definitions: dict[str, pytest.FixtureDef[Any]] = {}

    @pytest.hookimpl(tryfirst=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> None:
        self._definitions[fixturedef.argname] = fixturedef

    def values(self, request: pytest.FixtureRequest, marked: MarkedNode) -> dict[str, Any]:
        """Set up the fixtures of a marker's tasks and rules, and return their values by name."""
        values = {name: _set_up(request, name) for name in sorted(marked.fixtures)}
        callspec = getattr(request.node, "callspec", None)
        self._check(values, getattr(callspec, "params", {}))
        return values

    def writing_to_classes(self, names: Container[str]) -> list[Any]:
        """Return the functions of those of these fixtures that use `request.cls` or `request.instance`."""
        functions = [each.func for name, each in self._definitions.items() if name in names]
        return [each for each in functions if inspect.isfunction(each) and _TEST_CLASS & set(each.__code__.co_names)]

    def needed_by(self, marked: MarkedNode) -> set[str]:
        """Return the names of a marker's fixtures, which have been set up, and of all those that they take."""
        needed: set[str] = set()
        waiting = set(marked.fixtures)
        while waiting:
            name = waiting.pop()
            needed.add(name)
            if name in self._definitions:
                waiting |= set(self._definitions[name].argnames) - needed
        return needed

    def _check(self, names: Iterable[str], parameters: Iterable[str], through: tuple[str, ...] = ()) -> None:
        """Refuse any fixture that may differ between tests. `through` names the fixtures that led here."""
        for name in names:
            definition = self._definitions.get(name)
            if name in through or (name == "request" and through):
                continue
            if definition is None or definition.scope in ("function", "class"):
                raise PolicyEvalError(f"the fixture {name} is made anew for each test or class. {_CURE}")
            if name in parameters:
                raise PolicyEvalError(f"the fixture {name} is parametrized. {_CURE}")
            self._check(definition.argnames, parameters, (*through, name))


def _set_up(request: pytest.FixtureRequest, name: str) -> Any:
    with error_context(f"the fixture {name} could not be set up"):
        try:
            return request.getfixturevalue(name)
        except pytest.FixtureLookupError:
            raise PolicyEvalError("there is no such fixture. Check its name.") from None
        except pytest.fail.Exception as error:
            raise PolicyEvalError(f"{str(error).splitlines()[0]} {_CURE}") from None
        except pytest.skip.Exception as error:
            skipped = error
    # Inside the error context, a skip would become an error.
    raise skipped


def refuse_overrides(item: pytest.Function, marked: MarkedNode) -> None:
    """Refuse an unmarked inner class that overrides such a fixture for its own tests."""
    chain = item.listchain()
    for node in chain[chain.index(marked.node) + 1 : -1]:
        if not isinstance(node, pytest.Class):
            continue
        for name in marked.fixtures:
            if hasattr(node.obj, name):
                raise PolicyEvalError(
                    f"{node.nodeid} defines the fixture {name}, which a task or rule of {marked.node.nodeid} takes. "
                    "Define it beside the marker, or give this class a marker of its own."
                )
