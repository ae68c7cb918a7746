"""This module makes each row's actions come late, for `vary.ActionDelay`."""

from collections import deque
from typing import Any

import numpy as np

from pytest_policyeval.arrays.trees import Tree, map_leaves, shapes
from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.schema.conditions.built_in import ActionDelay
from pytest_policyeval.tasks.conditions.batch import Applied
from pytest_policyeval.tasks.vector.backend import convert_like, copy_array, where_rows, zeros_like

from .row_constants import like_one_row


class DelayedActions:
    """This keeps the last few actions of a batch, as arrays or as tensors."""

    def __init__(self, delay: Applied[ActionDelay]) -> None:
        self._delay = delay
        self._longest = int(delay.values.max())
        # The newest comes first. Before the first action, the initial one stands in.
        self._recent: deque[Tree] = deque(maxlen=self._longest + 1)
        # For each delay above 0, the rows that have it.
        self._rows: dict[int, Any] = {steps: delay.values == steps for steps in set(delay.values.tolist()) - {0}}

    def __call__(self, action: Tree) -> Tree:
        """Take the newest action, and return the one that acts now in each row."""
        # The task may write into the action that it is given.
        newest = map_leaves(copy_array, action)
        if not self._recent:
            self._start(newest)
        self._recent.appendleft(newest)
        for steps, rows in self._rows.items():
            action = where_rows(rows, self._recent[steps], action)
        return action

    def _start(self, first: Tree) -> None:
        initial = first
        if self._delay.condition.initial is not None:
            what = f"the initial action of the condition {self._delay.name!r}"
            given = like_one_row(self._delay.condition.initial.value, first, what, "action")
            initial = map_leaves(self._for_all_rows, first, given)
        self._recent.extend([initial] * self._longest)
        # Tensors move to their device once, and not at each step.
        map_leaves(self._move_rows_to, first)

    def _move_rows_to(self, leaf: Any) -> None:
        self._rows = {steps: convert_like(leaf, rows) for steps, rows in self._rows.items()}

    def _for_all_rows(self, template: Any, row: Any) -> Any:
        values = zeros_like(template)
        values[...] = convert_like(template, row)
        if "float" not in str(template.dtype) and np.any(row != np.round(row)):
            raise PolicyEvalError(
                f"the initial action of the condition {self._delay.name!r} has fractions, but the actions of shape "
                f"{shapes(template)} are whole numbers."
            )
        return values
