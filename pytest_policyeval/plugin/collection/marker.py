"""The `policyeval` marker: which module or class a test belongs to, and what that declares."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pytest

from pytest_policyeval.base.errors import PolicyEvalError, choices
from pytest_policyeval.base.validation import MAX_BATCH, MAX_EPISODES, seeding, switch, whole_number
from pytest_policyeval.plugin.options import OPTIONS, Settings
from pytest_policyeval.policies.references.resolve import AgreeOnValue
from pytest_policyeval.schema.cases.file import cases_path
from pytest_policyeval.schema.conditions.base import Condition
from pytest_policyeval.schema.conditions.declared import conditions_by_task
from pytest_policyeval.schema.plan import evaluation_name
from pytest_policyeval.tasks.defaults import default_batch, default_episodes, gpu_batch
from pytest_policyeval.tasks.open import as_task
from pytest_policyeval.tasks.protocol import Task

from .adversaries import Adversary, read_adversaries
from .rules import MARKER, Owner, RuleDefinition, find_rules, own_marks

_KEYWORDS = (
    *("task", "episodes", "batch", "splits", "policy", "compare", "adversary", "load", "tools"),
    *("seeds", "clip", "allow_infinite", "conditions", "hardware", "cases"),
)


@dataclass(frozen=True)
class _FromFixture:
    name: str


def from_fixture(name: str) -> _FromFixture:
    """Stand for the task that a fixture gives, in a marker. The evaluation takes the fixture's name.

    Args:
        name: The name of a module- or session-scoped fixture.
    """
    if not isinstance(name, str):
        raise PolicyEvalError(
            f'from_fixture takes the fixture\'s name as text, as in from_fixture("task"), not {name!r}.'
        )
    return _FromFixture(name)


@dataclass(frozen=True, eq=False)
class MarkedNode:
    """A marked module or class, with what its marker declares."""

    node: Owner
    keywords: Mapping[str, Any]
    tasks: Mapping[str, Task | _FromFixture]
    rules: tuple[RuleDefinition, ...]
    # Those that this run evaluates.
    splits: tuple[str | None, ...]
    adversaries: Mapping[str | None, Adversary | None]
    # By task name.
    conditions: Mapping[str, Mapping[str, Condition]]
    # Finding one compiles every task's model, and each evaluation of a suite asks for it.
    _gpu_batches: dict[object, int] = field(default_factory=dict, init=False)

    @property
    def fixtures(self) -> set[str]:
        """The names of the fixtures that the tasks and rules take."""
        names = {task.name for task in self.tasks.values() if isinstance(task, _FromFixture)}
        return names.union(*(rule.fixtures for rule in self.rules))

    @property
    def may_have_margins(self) -> bool:
        return any(map(self.task_may_have_margins, self.tasks))

    def task_may_have_margins(self, name: str) -> bool:
        task = self.tasks[name]
        # A fixture's task is not known yet.
        return not isinstance(task, Task) or task._may_have_margins

    @property
    def cases_file(self) -> Path | None:
        """The file of its pinned cases, if it names one."""
        given = self.keywords.get("cases")
        if given is None:
            return None
        return cases_path(given, self.node.path.parent)

    def episodes(self, settings: Settings) -> int:
        """Return how many episodes each evaluation has."""
        episodes = self._asked("episodes", settings) or default_episodes(self.tasks)
        return episodes or int(OPTIONS["episodes"].default)

    def batch(self, settings: Settings) -> int:
        """Return how many rows each batch has, unless a GPU decides that."""
        batch = self._asked("batch", settings) or default_batch(self.tasks)
        return batch or int(OPTIONS["batch"].default)

    def has_gpu_default(self, settings: Settings) -> bool:
        """Say whether the width depends on the machine's GPU."""
        return settings.get("engine") == "warp" and not self._asked("batch", settings)

    def planned_batch(self, settings: Settings, agree: AgreeOnValue) -> int:
        """Return how many rows each batch has. `agree` gives workers with different GPUs the first one's width."""
        if not self.has_gpu_default(settings):
            return self.batch(settings)
        asked = (self.episodes(settings), settings.get("device"), settings.get("warp_deterministic"))
        if asked not in self._gpu_batches:
            own = gpu_batch(self.tasks, *asked) or self.batch(settings)
            self._gpu_batches[asked] = int(agree(f"the width of {self.node.nodeid}", str(own)))
        return self._gpu_batches[asked]

    def _asked(self, key: str, settings: Settings) -> int | None:
        """Return the number that a flag, the marker or an ini setting gives."""
        asked: int | None = settings.flags.get(key) or self.keywords.get(key) or settings.ini.get(key)
        return asked

    def id_prefix(self, task: str, split: str | None, adversary: str | None) -> str:
        """Return what tells one evaluation's items from those of the marker's others."""
        declared_splits = self.keywords.get("splits") or ()
        if adversary or max(len(self.tasks), len(self.splits), len(declared_splits)) > 1:
            return f"{id_text(evaluation_name(task, split, adversary))}-"
        return ""


def owner_of(item: pytest.Item) -> Owner | None:
    """Return the innermost marked class or module of an item."""
    if _marks(item):
        raise PolicyEvalError(f"{item.nodeid}: the policyeval marker goes on a module (as pytestmark) or on a class.")
    for parent in reversed(item.listchain()):
        if isinstance(parent, pytest.Module | pytest.Class) and _marks(parent):
            return parent
    return None


def names_cases(node: Owner) -> bool:
    """Say whether a marked module or class names a cases file, without checking the rest of its marker."""
    return _marks(node)[-1].kwargs.get("cases") is not None


def read_marker(node: Owner, settings: Settings) -> MarkedNode:
    try:
        return _read_marker(node, settings)
    except PolicyEvalError as error:
        raise PolicyEvalError(f"{node.nodeid}: {error}") from None


def _read_marker(node: Owner, settings: Settings) -> MarkedNode:
    if sum(mark.name == MARKER for mark in own_marks(node.obj)) > 1:
        raise PolicyEvalError("it has two policyeval markers. For several tasks, give one marker a dict of them.")
    # A class's marks come in the order of its bases, the most derived last.
    mark = _marks(node)[-1]
    if mark.args:
        raise PolicyEvalError("the marker takes keywords only, as in policyeval(task=CartPole()).")
    keywords = mark.kwargs
    _check_keywords(keywords)
    tasks = _tasks(keywords.get("task"))
    splits = _splits(tasks, keywords.get("splits"), settings)
    adversaries = read_adversaries(keywords.get("adversary"), node.path.parent, settings)
    conditions = conditions_by_task(keywords.get("conditions"), tasks)
    marked = MarkedNode(node, keywords, tasks, find_rules(node), splits, adversaries, conditions)
    _check_names(marked)
    _check_players(marked)
    # This refuses banks of unequal sizes here, where the message names the marker.
    marked.episodes(settings)
    return marked


def _check_keywords(keywords: Mapping[str, Any]) -> None:
    for key in keywords:
        if key not in _KEYWORDS:
            raise PolicyEvalError(f"the marker has no keyword {key!r}. It has {choices(_KEYWORDS)}.")
    for key, limit in (("episodes", MAX_EPISODES), ("batch", MAX_BATCH)):
        if keywords.get(key) is not None:
            whole_number(keywords[key], key, 1, limit)
    for key, check in (("seeds", seeding), ("clip", switch), ("allow_infinite", switch), ("hardware", switch)):
        if keywords.get(key) is not None:
            check(keywords[key], key)
    load = keywords.get("load")
    if load is not None and not callable(load):
        raise PolicyEvalError(f"load must be a function of a CheckpointFile, not {load!r}.")


def _check_names(marked: MarkedNode) -> None:
    names = [
        evaluation_name(task, split, adversary)
        for task in marked.tasks
        for split in marked.splits
        for adversary in marked.adversaries
    ]
    if len(set(map(id_text, names))) < len(names):
        raise PolicyEvalError(f"the names {choices(names)} must differ in their letters or digits.")


def _check_players(marked: MarkedNode) -> None:
    """Refuse a dict of policies that is not for exactly the marker's tasks."""
    players = [(key, marked.keywords.get(key)) for key in ("policy", "compare")]
    players += [("adversary", each.value) for each in marked.adversaries.values() if each]
    for key, given in players:
        if isinstance(given, Mapping) and set(given) != set(marked.tasks):
            raise PolicyEvalError(f"{key} is for {choices(given)}, but the tasks are {choices(marked.tasks)}.")


def _tasks(declared: object) -> dict[str, Task | _FromFixture]:
    if isinstance(declared, Mapping) and declared:
        tasks = {name: _task(value) for name, value in declared.items()}
    else:
        only = _task(declared)
        tasks = {only.name: only}
    if not all(isinstance(name, str) and name for name in tasks):
        raise PolicyEvalError(f"a task's name must be text, not one of {choices(tasks)}.")
    return tasks


def _task(value: object) -> Task | _FromFixture:
    if isinstance(value, _FromFixture):
        return value
    return as_task(value)


def _splits(tasks: Mapping[str, Task | _FromFixture], declared: Any, settings: Settings) -> tuple[str | None, ...]:
    is_list_of_names = isinstance(declared, list | tuple) and all(isinstance(name, str) for name in declared)
    if declared is not None and not is_list_of_names:
        raise PolicyEvalError(f'splits must be a list of names, as in splits=["nominal"], not {declared!r}.')
    splits = tuple(settings.get("split", declared or None) or ())
    for name, task in tasks.items():
        for split in splits:
            if isinstance(task, Task) and split not in task.splits:
                raise PolicyEvalError(f"the task {name} has no split {split!r}. It has: {choices(task.splits)}.")
    return splits or (None,)


def id_text(name: str) -> str:
    """Return a name as part of an item's id. pytest escapes other characters, and splits ids at brackets and colons."""

    def replacement(match: re.Match[str]) -> str:
        if match[0].isascii():
            return "_"
        return f"u{ord(match[0]):x}"

    return re.sub(r"[^A-Za-z0-9_.-]", replacement, name)


def _marks(node: pytest.Item | Owner) -> list[pytest.Mark]:
    return [mark for mark in node.own_markers if mark.name == MARKER]
