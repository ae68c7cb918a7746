"""The interface between a MujocoTask's `sim` and the simulator under it."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol

import array_api_compat.numpy
import numpy as np

from pytest_policyeval.arrays.trees import Array, Mask, Tree, as_batch
from pytest_policyeval.base.errors import PolicyEvalError

from .fields import shared_value


class Arrays:
    """The array operations that an engine needs, for numpy.

    A subclass provides another library's.
    """

    xp: Any = array_api_compat.numpy

    def constant(self, values: Any, dtype: Any = None) -> Any:
        """Return `values` as an array that can be combined with the simulator's fields."""
        return np.asarray(values, dtype)

    def adopt(self, value: Any) -> Any:
        """Return what a task returned as an array. It may share memory with `value`."""
        return np.asarray(value)

    def adopt_tree(self, tree: Tree) -> Tree:
        """Adopt every leaf of an observation."""
        return as_batch(tree)

    def copy(self, value: Any) -> Any:
        """Return `value` as an array with its own memory."""
        return np.array(value)

    def doubles(self, value: Any) -> Any:
        """Return a copy as float64."""
        return np.array(value, np.float64)

    def is_writable(self, value: Any) -> bool:
        """Return whether `value` is an array that can be assigned to."""
        return isinstance(value, np.ndarray) and value.flags.writeable

    def version(self, array: Any) -> object:
        """Return a value that is different once `array` has been written to."""
        return array.tobytes()

    def on_host(self, value: Any) -> Any:
        """Return `value` in a form that numpy accepts."""
        return value

    def stack_on_host(self, series: Sequence[Any]) -> Array:
        """Stack the steps of a series into one numpy array."""
        return np.array(series)


NUMPY = Arrays()


class SubstepWatcher(Protocol):
    """Reads fields of `MjData` after every physics step of an engine."""

    # They include `sensordata`, with the sensors that are hidden from the task.
    fields: list[str]

    def before_steps(self) -> None:
        """Prepare for one or more physics steps, between which the task writes nothing."""

    def after_steps(self, readings: Mapping[str, Any]) -> None:
        """Take each field as some of those steps left it, in order.

        The arrays are the watcher's to keep, and have the axes (rows, steps, numbers).
        """


class TaskEngine(Protocol):
    """The part of an engine that a task reaches through `sim`."""

    width: int
    arrays: Arrays

    def field(self, name: str) -> Any:
        """Return a live, up-to-date data or model field, with a leading batch axis."""

    def selected(self) -> list[int]:
        """Return the rows that are still running."""

    def scene(self, row: int) -> tuple[Any, Any]:
        """Return a row's `MjModel` and `MjData`. The next call may overwrite them."""


class Engine(TaskEngine, Protocol):
    """Simulates one batch."""

    # This count rises whenever writes to the model take effect.
    model_writes: int

    def refresh(self) -> None:
        """Bring the constants and the outputs up to date with what the task has written."""

    def step(self, count: int) -> None:
        """Take `count` physics steps."""

    def take_peak_force(self) -> Any:
        """Return each row's largest normal force on the robot since the last call, in newtons."""

    def watch(self, watcher: SubstepWatcher) -> None:
        """Show every further physics step to a watcher. The task must have a `robot`."""

    def body_position(self, body: int) -> Any:
        """Return a body's present position in each row, for a watcher. The next call may overwrite it."""

    def parameter(self, name: str) -> Any:
        """Return a model field's live value in each row, or None while all rows share the model's."""

    def write_parameters(self, values: Mapping[str, Any], new_masses: Mask) -> None:
        """Write whole model fields, and derive the constants again only in the rows that have new masses.

        Deriving them may change their last bits, and a condition with no effect would then seem to have one.
        """

    def parameters(self) -> Mapping[str, Array]:
        """Return the model fields that the task may have written, with a value for every row."""

    def written_fields(self) -> Collection[str]:
        """Return the model fields that the task has written, even if they were recomputed since."""

    def ended_data(self, row: int) -> Any:
        """Return an `MjData` of the row's last step, with every field computed."""


def row_values(engine: Engine, model: Any, name: str) -> Any:
    """Return a model field with a leading batch axis, which has length 1 while all rows share it.

    Unlike `Engine.field`, this never makes the engine hold a copy for each row.
    """
    values = engine.parameter(name)
    if values is None:
        return engine.arrays.constant(shared_value(model, name)[None])
    return values


def not_writable(name: str) -> PolicyEvalError:
    """Return the error for a write to a read-only field."""
    return PolicyEvalError(
        f"{name} is computed or fixed, and cannot be written. "
        "Write state (qpos, qvel, ctrl, mocap_pos) or a model parameter (body_mass, geom_friction)."
    )
