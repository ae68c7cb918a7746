"""Makes the fresh copy of a MujocoTask that each batch runs on."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mujoco

from pytest_policyeval.tasks.objects.copies import Copier
from pytest_policyeval.tasks.objects.graph import slot_values
from pytest_policyeval.tasks.protocol import Task


def attributes(task: Task) -> dict[str, Any]:
    """Return the values that are set in the task's classes and on the task itself."""
    inherited = {name: value for cls in reversed(type(task).__mro__) for name, value in vars(cls).items()}
    values = {
        name: value
        for name, value in inherited.items()
        if not name.startswith(("__", "_abc_")) and not hasattr(value, "__get__")
    }
    return values | vars(task)


class TaskCopies:
    """Makes each batch's copy of a task, and redirects code that holds the original to that copy.

    Args:
        task: the task to copy.
        original: the user's own object, if `task` is a renamed copy of it.
    """

    def __init__(self, task: Task, original: Task | None) -> None:
        self._task = task
        self._originals = [task]
        if original is not None:
            self._originals.append(original)
        self._current: Task | None = None
        self._running = False
        # Each original with its own attributes, while it shows those of the copy.
        self._hidden: list[tuple[Task, dict[str, Any]]] = []

    def renew(self) -> Any:
        """Return a new copy.

        It shares only the model and what cannot be copied, such as open files.
        """
        self.forget()
        clone = copy.copy(self._task)
        # Class attributes are copied too, or they would carry one batch's writes into the next.
        values = (attributes(self._task), slot_values(self._task))
        replaced = {id(original): clone for original in self._originals}
        (in_dict, in_slots), _ = Copier(values, _is_model, replaced).copy()
        vars(clone).update(in_dict)
        for name, value in in_slots.items():
            object.__setattr__(clone, name, value)
        self._current = clone
        if self._running:
            self._redirect_originals()
        return clone

    def forget(self) -> None:
        """Let go of the current copy, which may hold a whole batch's arrays."""
        self._restore_originals()
        self._current = None

    @contextmanager
    def running(self) -> Iterator[None]:
        """Within the block, the original has the attributes of the current copy. Afterwards it has its own again.

        A rule, a policy or a method may hold the original in a global, a fixture or a closure.
        Without this, it would read the values from before `reset`.
        """
        self._running = True
        self._redirect_originals()
        try:
            yield
        finally:
            self._running = False
            self._restore_originals()

    def _redirect_originals(self) -> None:
        if self._current is None:
            return
        for original in self._originals:
            self._hidden.append((original, vars(original)))
            # A frozen dataclass refuses a plain assignment.
            object.__setattr__(original, "__dict__", vars(self._current))

    def _restore_originals(self) -> None:
        while self._hidden:
            original, own = self._hidden.pop()
            object.__setattr__(original, "__dict__", own)


def _is_model(value: object) -> bool:
    return isinstance(value, mujoco.MjModel | mujoco.MjSpec)
