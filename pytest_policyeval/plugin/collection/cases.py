"""The items of a marker's pinned cases."""

import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from operator import methodcaller
from pathlib import Path
from typing import Any

import pytest

from pytest_policyeval.plugin.options import Settings
from pytest_policyeval.policies.references.resolve import AgreeOnValue, locate
from pytest_policyeval.schema.cases.case import PinnedCase, refuse_other_adversary
from pytest_policyeval.schema.cases.file import read_cases
from pytest_policyeval.schema.plan import ADVERSARY, evaluation_name

from .flag_gates import AddedItem
from .marker import MarkedNode, read_marker
from .targets import Target, reference, targets_of


class CaseItem(AddedItem):
    """The gate of one pinned case."""


class _LeftOutCase(pytest.Item):
    """A case whose split or adversary the run's flags have replaced with others."""

    def runtest(self) -> None:
        pytest.skip("--policy-split or --policy-adversary leaves out its evaluation")

    def reportinfo(self) -> tuple[Any, int | None, str]:
        return self.path, 0, self.name


def case_items(marked: MarkedNode, settings: Settings, agree: AgreeOnValue) -> list[pytest.Item]:
    """Read a marker's cases file, and return an item for each case."""
    if marked.cases_file is None:
        return []
    # By the name of a task in a split, and then by adversary.
    running: dict[str, dict[str | None, Target]] = {}
    for target in targets_of(marked):
        running.setdefault(_name(target), {})[_adversary(target, settings, agree)] = target
    without_flags = targets_of(read_marker(marked.node, replace(settings, flags={})))
    declared = {_name(target): marked.conditions[target.task] for target in (*without_flags, *targets_of(marked))}
    items: list[pytest.Item] = []
    for pinned in read_cases(marked.cases_file, declared):
        targets = running.get(pinned.evaluation, {})
        case = _with_spelling_of(pinned, targets, (settings.flag_base, settings.ini_base, marked.node.path.parent))
        if not targets or (case.adversary not in targets and "adversary" in settings.flags):
            items.append(_LeftOutCase.from_parent(marked.node, name=case.gate_name))
        else:
            refuse_other_adversary(case, list(targets))
            items.append(_gate_of(case, targets[case.adversary]))
    return items


def _with_spelling_of(case: PinnedCase, adversaries: Collection[str | None], folders: Sequence[Path]) -> PinnedCase:
    """Return the case with its adversary named as in this run, where that is another path to the same file.

    A reference does not say where it was typed, so it may start from any of `folders`.
    """
    if case.adversary is None or case.adversary in adversaries:
        return case

    def paths(reference: str) -> set[str]:
        return {os.path.realpath(folder / os.path.expanduser(reference)) for folder in folders}

    for adversary in adversaries:
        if adversary is not None and paths(adversary) & paths(case.adversary):
            return replace(case, adversary=adversary)
    return case


def _name(target: Target) -> str:
    return evaluation_name(target.task, target.split)


def _adversary(target: Target, settings: Settings, agree: AgreeOnValue) -> str | None:
    given = reference(target, ADVERSARY, settings)
    if given is None:
        return None
    return locate(given.value, given.base, target.task, agree).plan.label


def _gate_of(case: PinnedCase, target: Target) -> pytest.Item:
    item = CaseItem.of(target, case.gate_name, methodcaller("_require_case", case))
    # From pytest 9.2, an id holds what is in its brackets apart. Without that, --last-failed would not know the item.
    if hasattr(item, "_id"):
        item._id = target.marked.node.id.child("cases").with_params(case.name)
    return item
