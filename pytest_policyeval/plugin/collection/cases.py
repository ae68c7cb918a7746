"""The items of a marker's pinned cases."""

from dataclasses import replace
from operator import methodcaller
from typing import Any

import pytest

from pytest_policyeval.plugin.options import Settings
from pytest_policyeval.schema.cases.file import read_cases

from .flag_gates import AddedItem
from .marker import MarkedNode, read_marker
from .targets import targets_of


class CaseItem(AddedItem):
    """The gate of one pinned case."""


class _LeftOutCase(pytest.Item):
    """A case whose evaluation is declared, but which the run's flags have replaced with another."""

    def runtest(self) -> None:
        pytest.skip("--policy-split or --policy-adversary leaves out its evaluation")

    def reportinfo(self) -> tuple[Any, int | None, str]:
        return self.path, 0, self.name


def case_items(marked: MarkedNode, settings: Settings) -> list[pytest.Item]:
    """Read a marker's cases file, and return an item for each case."""
    if marked.cases_file is None:
        return []
    running = {target.name: target for target in targets_of(marked)}
    without_flags = targets_of(read_marker(marked.node, replace(settings, flags={})))
    declared = {target.name: marked.conditions[target.task] for target in (*without_flags, *running.values())}
    items: list[pytest.Item] = []
    for case in read_cases(marked.cases_file, declared):
        if case.evaluation in running:
            items.append(CaseItem.of(running[case.evaluation], case.gate_name, methodcaller("_require_case", case)))
        else:
            items.append(_LeftOutCase.from_parent(marked.node, name=case.gate_name))
    return items
