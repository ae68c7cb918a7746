"""The fixtures that tasks and rules take. Whichever test asks for a batch, they must mean the same."""

from collections.abc import Iterable
from typing import Any

import pytest

from pytest_policyeval.base.errors import PolicyEvalError, error_context

from .marker import MarkedNode

_CURE = 'Tasks and rules take only unparametrized fixtures with scope="module" or scope="session".'


class SharedFixtures:
    """A plugin that notes how each fixture was defined, as pytest sets it up."""

    def __init__(self) -> None:
        self._definitions: dict[str, pytest.FixtureDef[Any]] = {}

    @pytest.hookimpl(tryfirst=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> None:
        self._definitions[fixturedef.argname] = fixturedef

    def values(self, request: pytest.FixtureRequest, marked: MarkedNode) -> dict[str, Any]:
        values = {}
        for name in sorted(marked.fixtures):
            with error_context(f"the fixture {name} could not be set up"):
                try:
                    values[name] = request.getfixturevalue(name)
                except pytest.FixtureLookupError:
                    raise PolicyEvalError("there is no such fixture. Check its name.") from None
                except pytest.fail.Exception as error:
                    raise PolicyEvalError(f"{str(error).splitlines()[0]} {_CURE}") from None
                except pytest.skip.Exception as error:
                    skipped = error
                    break
        else:
            self._check(values, getattr(getattr(request.node, "callspec", None), "params", {}))
            return values
        raise skipped

    def _check(self, names: Iterable[str], parameters: Iterable[str], through: tuple[str, ...] = ()) -> None:
        for name in names:
            definition = self._definitions.get(name)
            if name in through or (name == "request" and through):
                continue
            if definition is None or definition.scope in ("function", "class"):
                raise PolicyEvalError(f"the fixture {name} is made anew for each test or class. {_CURE}")
            if name in parameters:
                raise PolicyEvalError(f"the fixture {name} is parametrized. {_CURE}")
            self._check(definition.argnames, parameters, (*through, name))


def refuse_overrides(item: pytest.Function, marked: MarkedNode) -> None:
    """An unmarked class inside the marker's owner would give its own tests another value."""
    chain = item.listchain()
    for node in chain[chain.index(marked.node) + 1 : -1]:
        if own := [name for name in marked.fixtures if isinstance(node, pytest.Class) and hasattr(node.obj, name)]:
            raise PolicyEvalError(
                f"{node.nodeid} defines the fixture {own[0]}, which a task or rule of {marked.node.nodeid} takes. "
                "Define it beside the marker, or give this class a marker of its own."
            )
