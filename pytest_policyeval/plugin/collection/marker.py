"""The `policyeval` marker: which module or class a test belongs to, and what that declares."""

import inspect
import re
import types
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pytest

from pytest_policyeval.base.errors import PolicyEvalError, choices
from pytest_policyeval.base.validation import MAX_BATCH, MAX_EPISODES, seeding, switch, whole_number
from pytest_policyeval.plugin.options import Settings
from pytest_policyeval.schema.plan import evaluation_name
from pytest_policyeval.tasks.open import as_task
from pytest_policyeval.tasks.protocol import Task

from .adversaries import Adversary, read_opponents

MARKER, RULE_MARKER = "policyeval", "success_rule"
_KEYWORDS = (
    *("task", "episodes", "batch", "splits", "policy", "compare", "adversary", "load", "tools"),
    *("seeds", "clip", "allow_infinite"),
)
_REFUSED_ON_RULES = ("parametrize", "skip", "skipif", "xfail", "usefixtures")

Owner = pytest.Module | pytest.Class


@dataclass(frozen=True)
class _FromFixture:
    name: str


def from_fixture(name: str) -> _FromFixture:
    """A task that the module- or session-scoped fixture `name` gives. The evaluation takes the fixture's name."""
    if not isinstance(name, str):
        raise PolicyEvalError(
            f'from_fixture takes the fixture\'s name as text, as in from_fixture("task"), not {name!r}.'
        )
    return _FromFixture(name)


@dataclass(frozen=True)
class RuleDefinition:
    # The classes between the marker's owner and the function, then the function.
    path: tuple[str, ...]
    holder: Any
    fixtures: tuple[str, ...]

    @property
    def name(self) -> str:
        return ".".join(self.path)

    def function(self) -> Any:
        """As in pytest, each call of a method gets a new instance."""
        return getattr(self.holder() if isinstance(self.holder, type) else self.holder, self.path[-1])


@dataclass(frozen=True, eq=False)
class MarkedNode:
    """A marked module or class."""

    node: Owner
    keywords: Mapping[str, Any]
    tasks: Mapping[str, Task | _FromFixture]
    rules: tuple[RuleDefinition, ...]
    # Those that this run evaluates.
    splits: tuple[str | None, ...]
    opponents: Mapping[str | None, Adversary | None]

    @property
    def fixtures(self) -> set[str]:
        """The fixtures that the tasks and rules take."""
        tasks = {task.name for task in self.tasks.values() if isinstance(task, _FromFixture)}
        return tasks.union(*(rule.fixtures for rule in self.rules))

    @property
    def may_have_margins(self) -> bool:
        return any(not isinstance(task, Task) or task._may_have_margins for task in self.tasks.values())

    def id_prefix(self, task: str, split: str | None, opponent: str | None) -> str:
        """What tells an evaluation's items from its siblings'."""
        several = len(self.tasks) > 1 or max(len(self.splits), len(self.keywords.get("splits") or ())) > 1
        return f"{id_text(evaluation_name(task, split, opponent))}-" if several or opponent else ""


def owner_of(node: pytest.Item) -> Owner | None:
    """The innermost marked class or module."""
    if _marks(node):
        raise PolicyEvalError(f"{node.nodeid}: the policyeval marker goes on a module (as pytestmark) or on a class.")
    owners = (parent for parent in reversed(node.listchain()) if isinstance(parent, pytest.Module | pytest.Class))
    return next((owner for owner in owners if _marks(owner)), None)


def read_scope(node: Owner, settings: Settings) -> MarkedNode:
    # A class's marks come in the order of its bases, the most derived last.
    mark = _marks(node)[-1]
    try:
        if sum(mark.name == MARKER for mark in _own_marks(node.obj)) > 1:
            raise PolicyEvalError("it has two policyeval markers. For several tasks, give one marker a dict of them.")
        if mark.args:
            raise PolicyEvalError("the marker takes keywords only, as in policyeval(task=CartPole()).")
        if unknown := [key for key in mark.kwargs if key not in _KEYWORDS]:
            raise PolicyEvalError(f"the marker has no keyword {unknown[0]!r}. It has {choices(_KEYWORDS)}.")
        for key, limit in (("episodes", MAX_EPISODES), ("batch", MAX_BATCH)):
            if mark.kwargs.get(key) is not None:
                whole_number(mark.kwargs[key], key, 1, limit)
        for key, check in (("seeds", seeding), ("clip", switch), ("allow_infinite", switch)):
            if mark.kwargs.get(key) is not None:
                check(mark.kwargs[key], key)
        if not (mark.kwargs.get("load") is None or callable(mark.kwargs["load"])):
            raise PolicyEvalError(f"load must be a function of a CheckpointFile, not {mark.kwargs['load']!r}.")
        tasks = _tasks(mark.kwargs.get("task"))
        splits = _splits(tasks, mark.kwargs.get("splits"), settings)
        opponents = read_opponents(mark.kwargs.get("adversary"), node.path.parent, settings)
        scope = MarkedNode(node, mark.kwargs, tasks, tuple(_rules(node, node.obj, ())), splits, opponents)
        names = [evaluation_name(task, split, each) for task in tasks for split in splits for each in opponents]
        if len(set(map(id_text, names))) < len(names):
            raise PolicyEvalError(f"the names {choices(names)} must differ in their letters or digits.")
        players = [(key, mark.kwargs.get(key)) for key in ("policy", "compare")]
        for key, given in (*players, *(("adversary", each.value) for each in opponents.values() if each)):
            if isinstance(given, Mapping) and set(given) != set(scope.tasks):
                raise PolicyEvalError(f"{key} is for {choices(given)}, but the tasks are {choices(scope.tasks)}.")
        return scope
    except PolicyEvalError as error:
        raise PolicyEvalError(f"{node.nodeid}: {error}") from None


def _tasks(declared: object) -> dict[str, Task | _FromFixture]:
    def task(value: object) -> Task | _FromFixture:
        return value if isinstance(value, _FromFixture) else as_task(value)

    if isinstance(declared, Mapping) and declared:
        tasks = {name: task(value) for name, value in declared.items()}
    else:
        only = task(declared)
        tasks = {only.name: only}
    if not all(isinstance(name, str) and name for name in tasks):
        raise PolicyEvalError(f"a task's name must be text, not one of {choices(tasks)}.")
    return tasks


def _splits(tasks: Mapping[str, Task | _FromFixture], declared: Any, settings: Settings) -> tuple[str | None, ...]:
    if declared is not None and not (isinstance(declared, list | tuple) and all(isinstance(s, str) for s in declared)):
        raise PolicyEvalError(f'splits must be a list of names, as in splits=["nominal"], not {declared!r}.')
    splits = tuple(settings.get("split", declared or None) or ())
    for name, task in tasks.items():
        if isinstance(task, Task) and (unknown := [split for split in splits if split not in task.splits]):
            raise PolicyEvalError(f"the task {name} has no split {unknown[0]!r}. It has: {choices(task.splits)}.")
    return splits or (None,)


def id_text(name: str) -> str:
    """pytest escapes other characters in ids, and splits ids at brackets and colons."""
    return re.sub(r"[^A-Za-z0-9_.-]", lambda match: "_" if match[0].isascii() else f"u{ord(match[0]):x}", name)


def _rules(node: Owner, holder: Any, path: tuple[str, ...]) -> Iterator[RuleDefinition]:
    """Read off the module or class itself, so that selecting tests cannot change what success means."""
    if any(mark.name == RULE_MARKER for mark in _own_marks(holder)):
        raise PolicyEvalError("the success_rule marker goes on each rule's function, not on a module or class.")
    members = _members(holder)
    classes = {name: value for name, value in members.items() if inspect.isclass(value)}
    collected = [cls for name, cls in classes.items() if node.istestclass(cls, name) and getattr(cls, "__test__", True)]
    for name, raw in members.items():
        value = raw.__func__ if isinstance(raw, staticmethod | classmethod) else raw
        if name in classes and value in collected:
            if not any(mark.name == MARKER for cls in value.__mro__ for mark in _own_marks(cls)):
                yield from _rules(node, value, (*path, name))
        elif name in classes:
            inherited = any(value in cls.__mro__ for cls in (*collected, holder) if isinstance(cls, type))
            if not inherited and any(map(_is_rule, _members(value).values())):
                raise PolicyEvalError(
                    f"the class {name} holds rules, but is not collected as tests. Rename it Test{name}."
                )
        elif inspect.isfunction(value) and _is_rule(raw):
            bound = isinstance(holder, type) and not isinstance(raw, staticmethod)
            if bound and (setups := [each for each, member in members.items() if _sets_up_self(each, member)]):
                raise PolicyEvalError(
                    f"{setups[0]} prepares self for each test, but the rule {name} is judged outside any test and "
                    "would not see it. Use a class attribute, or a module-scoped fixture."
                )
            yield RuleDefinition((*path, name), holder, _fixtures_of(node, name, value, bound))
        elif callable(value) and node.istestfunction(value, name) and _judges_unmarked(value, members):
            raise PolicyEvalError(
                f"{name} takes episode but is not a rule, so it would not count. Mark this test with "
                "@pytest.mark.success_rule, and let any decorator on it use functools.wraps."
            )


def _members(holder: Any) -> dict[str, Any]:
    spaces = [vars(cls) for cls in reversed(holder.__mro__)] if isinstance(holder, type) else [vars(holder)]
    return {name: value for space in spaces for name, value in space.items()}


def _is_rule(member: Any) -> bool:
    if not isinstance(member, types.FunctionType | staticmethod | classmethod):
        return False
    return any(mark.name == RULE_MARKER for mark in _own_marks(member) + _own_marks(getattr(member, "__func__", None)))


def _judges_unmarked(function: Any, members: Mapping[str, Any]) -> bool:
    """Also where a decorator has hidden both the mark and the signature."""
    own = "episode" in members or any(mark.name == "parametrize" for mark in _own_marks(function))
    hidden = inspect.getclosurevars(function).nonlocals.values() if inspect.isfunction(function) else ()
    return any(map(_is_rule, hidden)) or (not own and "episode" in inspect.signature(function).parameters)


def _sets_up_self(name: str, member: Any) -> bool:
    # Where pytest 8.4 and later, and earlier versions, keep a fixture's settings.
    fixture: Any = getattr(member, "_fixture_function_marker", None) or getattr(member, "_pytestfixturefunction", None)
    return name == "setup_method" or (fixture is not None and fixture.autouse and fixture.scope == "function")


def _fixtures_of(node: Owner, name: str, function: Any, bound: bool) -> tuple[str, ...]:
    if not node.istestfunction(function, name):
        raise PolicyEvalError(
            f"the rule {name} is not named like a test, so it could not be replayed. Rename it test_{name}."
        )
    if refused := [mark.name for mark in _own_marks(function) if mark.name in _REFUSED_ON_RULES]:
        raise PolicyEvalError(
            f"the rule {name} is marked {refused[0]}, but every rule judges every episode in the same way. "
            "Remove the mark. To record a check that does not decide, pass required=False."
        )
    parameters = list(inspect.signature(function).parameters.values())[int(bound) :]
    names = [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if "episode" not in names:
        raise PolicyEvalError(f"the rule {name} must take an argument named episode.")
    return tuple(fixture for fixture in names if fixture != "episode")


def _marks(node: pytest.Item | Owner) -> list[pytest.Mark]:
    return [mark for mark in node.own_markers if mark.name == MARKER]


def _own_marks(holder: Any) -> list[Any]:
    marks = getattr(holder, "__dict__", {}).get("pytestmark", [])
    return list(marks) if isinstance(marks, list | tuple) else [marks]
