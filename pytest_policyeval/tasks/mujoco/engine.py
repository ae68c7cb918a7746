"""What a MujocoTask's `sim` needs from the simulator under it, and from that simulator's kind of array."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol

import array_api_compat.numpy
import numpy as np

from pytest_policyeval.arrays.trees import Array, Tree, as_batch
from pytest_policyeval.base.errors import PolicyEvalError


class Arrays:
    """numpy's. A subclass serves another library's."""

    xp: Any = array_api_compat.numpy

    def constant(self, values: Any, dtype: Any = None) -> Any:
        """As an array that goes with the simulator's fields."""
        return np.asarray(values, dtype)

    def adopt(self, value: Any) -> Any:
        """What a task returned, as an array that may still be live."""
        return np.asarray(value)

    def adopt_tree(self, tree: Tree) -> Tree:
        return as_batch(tree)

    def copy(self, value: Any) -> Any:
        return np.array(value)

    def doubles(self, value: Any) -> Any:
        """A copy as float64."""
        return np.array(value, np.float64)

    def is_writable(self, value: Any) -> bool:
        return isinstance(value, np.ndarray) and value.flags.writeable

    def on_host(self, value: Any) -> Any:
        """Something that numpy takes."""
        return value

    def stack_on_host(self, series: Sequence[Any]) -> Array:
        return np.array(series)


NUMPY = Arrays()


class Engine(Protocol):
    """One batch of simulations."""

    width: int
    arrays: Arrays

    def field(self, name: str) -> Any:
        """A data or model field with a leading batch axis: live, and current."""

    def refresh(self) -> None:
        """Bring the constants and the outputs up to date with what the task has written."""

    def step(self, count: int) -> None: ...

    def take_peak_force(self) -> Any:
        """Each row's largest normal force on the robot since the last call."""

    def selected(self) -> list[int]:
        """The rows that still run."""

    def scene(self, row: int) -> tuple[Any, Any]:
        """A row's model and data. The next call may overwrite them."""

    def varied_parameters(self) -> dict[str, Array]:
        """The entries of model fields that the task has written, each with its value for every row."""

    def parameters(self) -> Mapping[str, Array]:
        """The model fields that the task may have written, each with its value for every row."""

    def written_fields(self) -> Collection[str]:
        """The model fields that the task has written, even if they have been computed again since."""

    def ended_data(self, row: int) -> Any:
        """An `MjData` of the row's ending step, with every field computed."""


def not_writable(name: str) -> PolicyEvalError:
    return PolicyEvalError(
        f"{name} is computed or fixed, and cannot be written. "
        "Write state (qpos, qvel, ctrl, mocap_pos) or a model parameter (body_mass, geom_friction)."
    )
