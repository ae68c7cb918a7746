"""The interface between `TensorSimulation` and each contract of vector environment.

Nothing of a row's next episode reaches its record. Values stay in the environment's own library, as numpy arrays
or torch tensors.
"""

import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from pytest_policyeval.arrays.action_spaces import ActionSpace
from pytest_policyeval.arrays.trees import Tree, leaves, map_leaves
from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.schema.setup import Notice
from pytest_policyeval.tasks.protocol import named_values

from .backend import copy_array
from .task import TensorOptions

_NOTHING: Mapping[str, Any] = MappingProxyType({})


class VectorStep(NamedTuple):
    """The result of one step of a vector environment. Each value has a row for each environment."""

    observation: Tree
    reward: Any
    terminated: Any
    truncated: Any
    # The rows that ended without giving their last observation. They show the previous one.
    unseen: Any
    info: Mapping[str, Any] = _NOTHING
    # For each key of `info` that some rows may lack, a mask of the rows that have it.
    present: Mapping[str, Any] = _NOTHING
    margins: tuple[Any, Any] | None = None
    # For each of the adapter's `ending_names`, the rows that it terminated.
    endings: Mapping[str, Any] = _NOTHING
    # For each simulation problem, such as diverged physics, the rows that have it.
    problems: Mapping[str, Any] = _NOTHING
    # What `VectorAdapter.measure` returned, before any row was reset.
    measured: Mapping[str, Any] = _NOTHING
    # The truncated rows that are known not to have reached the environment's time limit, or None if none is known.
    cut_short: Any = None
    # With `plays_ended_rows`, the observation as the environment gave it, in which an ended row has started over.
    all_rows_observation: Tree | None = None


class VectorAdapter(ABC):
    """Resets and steps one environment. Its constructor refuses options that the contract cannot serve.

    Args:
        env: what the task's factory returned.
        width: the number of rows.
        options: the task's arguments.
    """

    #: Whether the library allows only one environment in a process at a time.
    one_per_process: ClassVar[bool] = False
    #: Whether each step has `margins`.
    has_margins: ClassVar[bool] = False
    #: Whether the players must act in ended rows too. `DeviceStep.all_rows_observation` says why.
    plays_ended_rows: ClassVar[bool] = False
    #: The environment's own names for the ways in which it terminates.
    ending_names: tuple[str, ...] = ()
    #: Whether the observation is a dict of groups, of which a policy reads some and a critic others.
    has_observation_groups = False

    def __init__(self, env: Any, width: int, options: TensorOptions) -> None:
        self.env = env
        self.width = width
        self.options = options

    @staticmethod
    @abstractmethod
    def recognises(env: Any) -> bool:
        """Tell whether the environment follows this contract, without importing its library."""

    @abstractmethod
    def reset(self, seeds: Sequence[int]) -> Tree:
        """Start an episode in every row, and return a copy of the observation.

        There is a seed for each row. An environment with one generator takes the first. With `options.reuse` this is
        called for every batch, and otherwise once.
        """

    @abstractmethod
    def step(self, action: Tree) -> VectorStep:
        """Step every row. The action is in the library of the observation."""

    @abstractmethod
    def action_space(self) -> ActionSpace:
        """Return the actions of one row."""

    @property
    def core(self) -> Any:
        """The environment without its wrappers."""
        return unwrapped(self.env)

    def dt(self) -> float | None:
        """Return the seconds of one step, if the environment says."""
        dt = getattr(self.core, "step_dt", None) or getattr(self.core, "dt", None)
        if isinstance(dt, numbers.Real):
            return float(dt)
        return None

    def share_compiled(self, compiled: Any) -> Any:
        """Take over what the previous environment's adapter compiled, if it fits. Return what the next may take."""
        return None

    def start_states(self) -> list[bytes]:
        """Return what sets each row's start apart besides its observation, for hashing. Call it right after a reset."""
        return [b""] * self.width

    def notices(self, random_action: Callable[[], Tree]) -> list[Notice]:
        """Return what a reader must know about the environment. This may reset it, and step it with such actions."""
        return []

    def batch_notices(self) -> list[Notice]:
        """Return what a reader must know about the batch that has just ended."""
        return []

    def measure(self, subject: Any) -> Mapping[str, Any]:
        """Return a copy of what the task's `measure` reads from `subject`. Call it before ended rows are reset."""
        if self.options.measure is None:
            return _NOTHING
        measured = named_values(self.options.measure(subject), "measure")
        for name, values in measured.items():
            check_signal(name, values, self.width)
        # Indexing turns a simulator's own kind of array, such as mjlab's, into a tensor.
        return {name: copy_array(values[:]) for name, values in measured.items()}

    def check_width(self, rows: int) -> None:
        """Raise unless the environment has as many rows as were asked for."""
        if rows != self.width:
            raise PolicyEvalError(f"TensorTask's function was asked for {self.width} environments, and made {rows}.")

    def flags(self, values: Any) -> Any:
        """Return `values` as one boolean for each row."""
        return self.column(values, "ending flags") != 0

    def column(self, values: Any, what: str) -> Any:
        """Return `values` as one number for each row."""
        if not torch.is_tensor(values):
            values = np.asarray(values)
        if tuple(values.shape) not in ((self.width,), (self.width, 1)):
            raise PolicyEvalError(
                f"the environment's {what} has shape {tuple(values.shape)}, but must have ({self.width},)."
            )
        return values.reshape(self.width)

    def copy_observation(self, observation: Tree) -> Tree:
        """Check the observation and copy it, because environments write each one into the same buffer."""
        for leaf in leaves(observation):
            is_numbers = torch.is_tensor(leaf) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind in "fiub")
            if not is_numbers or leaf.shape[:1] != (self.width,):
                raise PolicyEvalError(
                    f"an observation holds a {type(leaf).__name__} of shape {tuple(getattr(leaf, 'shape', ()))}, but "
                    f"must be tensors or arrays of numbers with a row for each of {self.width} environments."
                )
        return map_leaves(copy_array, observation)


def check_signal(name: str, values: Any, width: int) -> None:
    """Raise unless a signal has a value for each row."""
    shape = tuple(getattr(values, "shape", ()))
    if shape[:1] != (width,):
        raise PolicyEvalError(f"the signal {name!r} has shape {shape}, but needs one for each row: ({width}, ...).")


def unwrapped(env: Any) -> Any:
    """Return the environment without its wrappers."""
    return getattr(env, "unwrapped", env)
