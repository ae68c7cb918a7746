"""Applies the physical conditions between a MujocoTask and its engine."""

import copy
from functools import cached_property
from typing import Any

import numpy as np

from pytest_policyeval.arrays.trees import Array
from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.schema.setup import TaskSetup
from pytest_policyeval.tasks.conditions.batch import BatchConditions
from pytest_policyeval.tasks.conditions.physical.model_changes import (
    LIGHT_COLOURS,
    NO_OFFSET,
    Change,
    headlight_factors,
    model_changes,
)
from pytest_policyeval.tasks.conditions.physical.pushes import scheduled_pushes

from .engine import Arrays, Engine
from .fields import shared_value

_FORCES = "xfrc_applied"


class _TaskField:
    """The task's side of a field that conditions change.

    Attributes:
        own: The values that the task has chosen, without conditions.
        shown: The array that the task reads and writes.
    """

    def __init__(self, own: Any, arrays: Arrays) -> None:
        self._arrays = arrays
        self.own = arrays.copy(own)
        self.shown = arrays.copy(own)
        self.show(own)

    def show(self, values: Any) -> None:
        self.shown[...] = values
        self._unwritten = self._arrays.copy(values)
        self._version = self._arrays.version(self.shown)

    def take_writes(self) -> bool:
        """Move what the task has written into `own`, and return whether there was anything."""
        if self._arrays.version(self.shown) == self._version:
            return False
        # An entry that the task left alone still shows its condition, which must not be applied again.
        still_conditioned = (self.shown == self._unwritten) & (self._unwritten != self.own)
        self.own = self._arrays.xp.where(still_conditioned, self.own, self.shown)
        return True


class ConditionedEngine:
    """The engine as a task sees it. The physics runs on the task's values, changed by the conditions.

    The task holds copies of the fields that conditions change. While it acts, they show its own
    values, so both `friction[:] = x` and `friction *= x` get the condition exactly once. At other
    times they show what the physics uses.
    """

    def __init__(self, engine: Engine, model: Any, conditions: BatchConditions, setup: TaskSetup) -> None:
        self.width = engine.width
        self.arrays = engine.arrays
        self._engine = engine
        self._model = model
        self._conditions = conditions
        self._headlights = headlight_factors(conditions)
        self._pushes = [(push, push.steps) for push in scheduled_pushes(conditions, setup)]
        # The model fields that conditions change.
        self._changed = frozenset(model_changes(model, conditions, model.body_mass))
        # The changes that are in force. There are none until the task's reset is over.
        self._changes: dict[str, Change] = {}
        self._task_fields: dict[str, _TaskField] = {}
        self._is_started = False
        self._is_acting = False

    def field(self, name: str) -> Any:
        """Return a field for the task to read or write."""
        self.pass_on_writes()
        is_changed = name in self._changed or (name == _FORCES and self._pushes)
        if is_changed and name not in self._task_fields:
            self._task_fields[name] = _TaskField(self._untouched(name), self.arrays)
            self._show(name)
        if name in self._task_fields:
            return self._task_fields[name].shown
        return self._engine.field(name)

    def selected(self) -> list[int]:
        """Return the rows that are still running."""
        return self._engine.selected()

    def scene(self, row: int) -> tuple[Any, Any]:
        """Return a row's `MjModel` and `MjData`. The next call may overwrite them."""
        model, data = self._engine.scene(row)
        if self._headlights is None or not self._is_started:
            return model, data
        if model is self._model:
            model = self._spare_model
        for colour in LIGHT_COLOURS:
            setattr(model.vis.headlight, colour, getattr(self._model.vis.headlight, colour) * self._headlights[row])
        return model, data

    def start(self) -> None:
        """Bring the conditions into force. Call it after the task's reset."""
        self.pass_on_writes()
        self._engine.refresh()
        self._is_started = True
        if not self._changed:
            return
        masses = self.own_parameters().get("body_mass", self._model.body_mass)
        changes = model_changes(self._model, self._conditions, masses)
        values = {}
        for name, (factor, offset) in changes.items():
            self._changes[name] = Change(self.arrays.constant(factor), self.arrays.constant(offset))
            if name in self._task_fields:
                values[name] = self._in_force(name)
            else:
                values[name] = self._changes[name].of(self._untouched(name))
        new_masses = np.zeros(self.width, bool)
        if "body_mass" in changes:
            new_masses = changes["body_mass"].offset.any(axis=1)
        self._engine.write_parameters(values, new_masses)
        for name in self._task_fields:
            self._show(name)
        self._engine.refresh()

    def before_acting(self, step: int) -> None:
        """Set the pushes for a step, and show the task its own values."""
        self.pass_on_writes()
        self._is_acting = True
        if self._pushes:
            self._set_pushes(step)
        for name in self._task_fields:
            self._show(name)

    def step(self, count: int) -> None:
        """Take `count` physics steps."""
        self.pass_on_writes()
        self._engine.step(count)

    def after_acting(self) -> None:
        """Show the task the values that the physics has used."""
        self._is_acting = False
        for name in self._task_fields:
            self._show(name)

    def pass_on_writes(self) -> None:
        """Give the engine what the task has written since the last call, changed by the conditions."""
        for name, field in self._task_fields.items():
            if field.take_writes():
                if name in self._changes and not self._is_acting:
                    raise PolicyEvalError(
                        f"the task wrote {name} outside reset, act, disturb and substep. There it shows the values "
                        "under the conditions, so they would be applied twice. Move the write to one of those methods."
                    )
                self._engine.field(name)[...] = self._in_force(name)
                self._show(name)

    def own_parameters(self) -> dict[str, Array]:
        """Return the model fields that the task may have written, without the conditions."""
        parameters = {name: values for name, values in self._engine.parameters().items() if name not in self._changed}
        for name, field in self._task_fields.items():
            if name != _FORCES:
                shared = shared_value(self._model, name)
                own = self.arrays.on_host(field.own)
                # An entry that the task left alone is the model's own number, and not its rounding to float32.
                parameters[name] = np.where(own == shared.astype(own.dtype), shared, own)
        return parameters

    def own_written_fields(self) -> set[str]:
        """Return the model fields that the task has written, besides those that conditions change."""
        return set(self._engine.written_fields()) - self._changed

    def _untouched(self, name: str) -> Any:
        """Return the values that a field starts with."""
        if name == _FORCES:
            return self.arrays.constant(np.zeros((self.width, self._model.nbody, 6)))
        shared = shared_value(self._model, name)
        return self.arrays.constant(np.broadcast_to(shared, (self.width, *shared.shape)))

    def _in_force(self, name: str) -> Any:
        own = self._task_fields[name].own
        if name in self._changes:
            return self._changes[name].of(own)
        return own

    def _show(self, name: str) -> None:
        field = self._task_fields[name]
        if self._is_acting:
            field.show(field.own)
        else:
            field.show(self._in_force(name))

    def _set_pushes(self, step: int) -> None:
        acting = [push for push, steps in self._pushes if step in steps]
        if not acting and _FORCES not in self._changes:
            return
        forces = np.zeros((self.width, self._model.nbody, 6))
        for push in acting:
            forces[:, self._model.body(push.body).id, :3] += push.forces_during(step)
        self._changes.pop(_FORCES, None)
        if acting:
            self._changes[_FORCES] = Change(1, self.arrays.constant(np.where(forces, forces, NO_OFFSET)))
        if _FORCES in self._task_fields:
            self._engine.field(_FORCES)[...] = self._in_force(_FORCES)
        else:
            self._engine.field(_FORCES)[...] = self.arrays.constant(forces)

    @cached_property
    def _spare_model(self) -> Any:
        return copy.copy(self._model)
