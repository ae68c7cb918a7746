"""Finds a marker's success rules on its module or class itself, so that selecting tests cannot change them."""

import inspect
import types
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import pytest

from pytest_policyeval.base.errors import PolicyEvalError

MARKER = "policyeval"
RULE_MARKER = "success_rule"
_REFUSED_ON_RULES = ("parametrize", "skip", "skipif", "xfail", "usefixtures")

Owner = pytest.Module | pytest.Class


@dataclass(frozen=True)
class RuleDefinition:
    """One function or method that is marked as a success rule."""

    # The names of the classes between the marker's owner and the function, and then the function's.
    path: tuple[str, ...]
    # The module or class that defines it.
    holder: Any
    fixtures: tuple[str, ...]
    # The classes between the marker's owner and the function. pytest sets up each only for its own tests.
    inner_classes: tuple[type, ...] = ()

    @property
    def name(self) -> str:
        return ".".join(self.path)

    @property
    def code(self) -> Any:
        """The function, or for a method, its whole class."""
        if isinstance(self.holder, type):
            return self.holder
        return getattr(self.holder, self.path[-1])

    def call(self, episode: object, fixtures: Mapping[str, object]) -> object:
        """Call the rule. As in pytest, each call of a method gets a new instance."""
        __tracebackhide__ = True
        holder = self.holder
        if isinstance(holder, type):
            holder = holder()
        return getattr(holder, self.path[-1])(episode=episode, **{name: fixtures[name] for name in self.fixtures})


def find_rules(node: Owner) -> tuple[RuleDefinition, ...]:
    return tuple(_rules_in(node, node.obj, ()))


def own_marks(holder: Any) -> list[Any]:
    """Return the marks on a module, a class or a function, without inherited ones."""
    marks = getattr(holder, "__dict__", {}).get("pytestmark", [])
    if isinstance(marks, list | tuple):
        return list(marks)
    return [marks]


def _rules_in(node: Owner, holder: Any, path: tuple[str, ...]) -> Iterator[RuleDefinition]:
    if _has_mark(holder, RULE_MARKER):
        raise PolicyEvalError("the success_rule marker goes on each rule's function, not on a module or class.")
    members = members_of(holder)
    test_classes = [value for name, value in members.items() if _is_test_class(node, name, value)]
    for name, member in members.items():
        value = member
        if isinstance(member, staticmethod | classmethod):
            value = member.__func__
        if inspect.isclass(member) and value in test_classes:
            if not any(_has_mark(cls, MARKER) for cls in value.__mro__):
                for rule in _rules_in(node, value, (*path, name)):
                    yield replace(rule, inner_classes=(value, *rule.inner_classes))
        elif inspect.isclass(member):
            _refuse_uncollected_rules(name, value, [*test_classes, holder])
        elif inspect.isfunction(value) and _is_rule(member):
            is_method = isinstance(holder, type) and not isinstance(member, staticmethod)
            if is_method:
                _refuse_setup_of_self(name, members)
            yield RuleDefinition((*path, name), holder, _fixtures_of(node, name, value, is_method))
        elif callable(value) and node.istestfunction(value, name) and _judges_unmarked(value, members):
            raise PolicyEvalError(
                f"{name} takes episode but is not a rule, so it would not count. Mark this test with "
                "@pytest.mark.success_rule, and let any decorator on it use functools.wraps."
            )


def autouse_fixtures(cls: type) -> list[Any]:
    return list(filter(_autouse_scope, members_of(cls).values()))


def _autouse_scope(member: Any) -> object:
    """Return the scope of an autouse fixture, or None for anything else."""
    fixture = getattr(member, "_fixture_function_marker", None)
    if fixture is not None and fixture.autouse:
        return fixture.scope
    return None


def members_of(holder: Any) -> dict[str, Any]:
    """Return a module's or a class's attributes as they were defined, with inherited ones."""
    if not isinstance(holder, type):
        return dict(vars(holder))
    return {name: value for cls in reversed(holder.__mro__) for name, value in vars(cls).items()}


def _has_mark(holder: Any, name: str) -> bool:
    return any(mark.name == name for mark in own_marks(holder))


def _is_test_class(node: Owner, name: str, value: Any) -> bool:
    return inspect.isclass(value) and node.istestclass(value, name) and bool(getattr(value, "__test__", True))


def _is_rule(member: Any) -> bool:
    if not isinstance(member, types.FunctionType | staticmethod | classmethod):
        return False
    return _has_mark(member, RULE_MARKER) or _has_mark(getattr(member, "__func__", None), RULE_MARKER)


def _refuse_uncollected_rules(name: str, cls: type, collected: list[Any]) -> None:
    is_inherited = any(cls in each.__mro__ for each in collected if isinstance(each, type))
    if not is_inherited and any(map(_is_rule, members_of(cls).values())):
        raise PolicyEvalError(f"the class {name} holds rules, but is not collected as tests. Rename it Test{name}.")


def _refuse_setup_of_self(rule: str, members: Mapping[str, Any]) -> None:
    for name, member in members.items():
        if name == "setup_method" or _autouse_scope(member) == "function":
            raise PolicyEvalError(
                f"{name} prepares self for each test, but the rule {rule} is judged outside any test and "
                "would not see it. Use a class attribute, or a module-scoped fixture."
            )


def _judges_unmarked(function: Any, members: Mapping[str, Any]) -> bool:
    """Say whether a test that is no rule looks like one, also where a decorator hides its mark and its signature."""
    if inspect.isfunction(function) and any(map(_is_rule, inspect.getclosurevars(function).nonlocals.values())):
        return True
    has_own_episode = "episode" in members or _has_mark(function, "parametrize")
    return not has_own_episode and "episode" in inspect.signature(function).parameters


def _fixtures_of(node: Owner, name: str, function: Any, is_method: bool) -> tuple[str, ...]:
    if not node.istestfunction(function, name):
        raise PolicyEvalError(
            f"the rule {name} is not named like a test, so it could not be replayed. Rename it test_{name}."
        )
    for mark in own_marks(function):
        if mark.name in _REFUSED_ON_RULES:
            raise PolicyEvalError(
                f"the rule {name} is marked {mark.name}, but every rule judges every episode in the same way. "
                "Remove the mark. To record a check that does not decide, pass required=False."
            )
    parameters = list(inspect.signature(function).parameters.values())
    if is_method:
        parameters = parameters[1:]
    required = [
        each.name
        for each in parameters
        if each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    if "episode" not in required:
        raise PolicyEvalError(f"the rule {name} must take an argument named episode.")
    return tuple(fixture for fixture in required if fixture != "episode")
