"""The evaluations and suites that markers declare, and their names."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.plugin.options import Settings
from pytest_policyeval.policies.references.resolve import Source
from pytest_policyeval.schema.plan import ADVERSARY, BASELINE, POLICY, EvaluationPlan, evaluation_name
from pytest_policyeval.schema.significance import shared_levels

from .marker import MarkedNode

# The name of each side's flag and marker keyword.
_KEYWORDS = {POLICY: "policy", BASELINE: "compare"}


@dataclass(frozen=True)
class Target:
    """One evaluation: a task of one marker, in one split, against one adversary."""

    marked: MarkedNode
    task: str
    split: str | None
    adversary: str | None

    @property
    def name(self) -> str:
        """Its name under its own marker."""
        return evaluation_name(self.task, self.split, self.adversary)

    @property
    def id_prefix(self) -> str:
        return self.marked.id_prefix(self.task, self.split, self.adversary)

    @property
    def group(self) -> "Group":
        return Group(self.marked, self.adversary)


@dataclass(frozen=True)
class Group:
    """What a suite pools. Adversaries are not pooled: they meet the same starts, which would count several times."""

    marked: MarkedNode
    adversary: str | None

    @property
    def targets(self) -> list[Target]:
        return [target for target in targets_of(self.marked) if target.adversary == self.adversary]


@dataclass(frozen=True, eq=False)
class Planned:
    """A target with its plan, and with where each player was found."""

    target: Target
    plan: EvaluationPlan
    sources: Mapping[str, Source]
    # The checkpoints that a selection or a bisection runs in it.
    candidates: Sequence[Source] = ()


class GivenPolicy(NamedTuple):
    """What names a player, as the user gave it."""

    value: Any
    # The folder that a relative path starts from.
    base: Path


def targets_of(marked: MarkedNode) -> list[Target]:
    return [Target(marked, *each) for each in product(marked.tasks, marked.splits, marked.adversaries)]


def groups_of(marked: MarkedNode) -> list[Group]:
    return [Group(marked, adversary) for adversary in marked.adversaries]


def evaluation_names(markers: Iterable[MarkedNode]) -> dict[Target, str]:
    """Name the evaluations, in the order of the report, which does not follow the order of the tests.

    Where two markers have a task of one name, each gets its module's or class's name in front.
    """
    targets = [target for marked in sorted(markers, key=long_name) for target in targets_of(marked)]
    names = {target: target.name for target in targets}
    for qualifier in (_short_name, long_name):
        uses = Counter(names.values())
        for target in targets:
            if uses[names[target]] > 1:
                names[target] = f"{qualifier(target.marked)}.{target.name}"
    for name, count in Counter(names.values()).items():
        if count > 1:
            raise PolicyEvalError(f"two evaluations are both named {name}. Collect each file once, or rename a task.")
    return names


def suite_names(markers: Iterable[MarkedNode]) -> dict[Group, str]:
    """Name each suite for its module or class, and for its splits where they are not those of the marker."""
    ordered = sorted(markers, key=long_name)
    uses = Counter(map(_short_name, ordered))
    names = {}
    for marked in ordered:
        name = f"{_short_name(marked)} suite"
        if uses[_short_name(marked)] > 1:
            name = f"{long_name(marked)} suite"
        if set(marked.splits) != set(marked.keywords.get("splits") or [None]):
            name += f" (only {', '.join(map(str, marked.splits))})"
        for group in groups_of(marked):
            names[group] = name
            if group.adversary:
                names[group] += f" vs {group.adversary}"
    return names


def run_levels(markers: Iterable[MarkedNode], settings: Settings) -> tuple[float, float]:
    """Return the levels for `worse`. They follow from what was collected, so selecting tests changes no verdict."""

    def is_compared(target: Target) -> bool:
        return all(reference(target, role, settings) for role in _KEYWORDS)

    counts = [sum(map(is_compared, group.targets)) for marked in markers for group in groups_of(marked)]
    return shared_levels(sum(counts), sum(count > 1 for count in counts))


def reference(target: Target, role: str, settings: Settings) -> GivenPolicy | None:
    """Return what names one player. A flag beats the marker, which beats the ini setting."""
    if role == ADVERSARY:
        adversary = target.marked.adversaries[target.adversary]
        if adversary is None:
            return None
        return GivenPolicy(_for_task(adversary.value, target.task), adversary.base)
    key = _KEYWORDS[role]
    candidates = (
        GivenPolicy(settings.flags.get(key), settings.flag_base),
        GivenPolicy(_for_task(target.marked.keywords.get(key), target.task), target.marked.node.path.parent),
        GivenPolicy(settings.ini.get(key), settings.ini_base),
    )
    return next((each for each in candidates if each.value is not None), None)


def _for_task(value: Any, task: str) -> Any:
    if isinstance(value, Mapping):
        return value[task]
    return value


def _short_name(marked: MarkedNode) -> str:
    return marked.node.name.removesuffix(".py")


def long_name(marked: MarkedNode) -> str:
    """Name a marker by its path, because node ids are not unique for files outside pytest's rootdir."""
    node = marked.node
    file = Path(os.path.relpath(node.path, node.config.invocation_params.dir)).as_posix()
    classes = [each.name for each in node.listchain() if isinstance(each, pytest.Class)]
    return "::".join([file, *classes])
