"""The interfaces through which the driver calls a policy."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pytest_policyeval.arrays.trees import Mask, Tree, leaves, map_leaves, stack
from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.policies.holder import PolicyHolder

from .token_usage import Usage


class RowPolicy(PolicyHolder, ABC):
    """A policy inside this package. It is told which rows are still running, so it can skip the others."""

    #: Whether it can sample its actions. If so, the driver sets `deterministic`.
    samples = False
    deterministic = True
    #: The rows whose last action the policy clipped by itself.
    clipped: Mask | None = None
    #: Whether its trainer clips actions to the task's bounds. If not, the evaluation must not either.
    trainer_clips = True

    @abstractmethod
    def reset(self, seeds: Sequence[int]) -> None:
        """Start a batch, with one seed for each row."""

    @abstractmethod
    def act_on(self, observation: Tree, live: Mask) -> Tree:
        """Return numpy actions for a batch. Those of rows that are not live are never used."""

    def act_on_device(self, observation: Tree) -> Tree | None:
        """Map tensors to tensors without waiting for their device. Return None if that is not possible."""
        return None

    def value(self, observation: Tree, live: Mask) -> Any:
        """Return each row's value, or None if there is no value function.

        It is called right after the reset, and must not change any later action.
        """
        return None

    def usage(self) -> Usage:
        """Return the tokens and dollars spent since the reset, if the policy reports them."""
        return Usage()

    def close(self) -> None:
        """Close any connections."""


class DrivenPolicy(ABC):
    """A policy that has a driver of its own, such as the result of `load_policy`."""

    @property
    @abstractmethod
    def _trainer_clips(self) -> bool:
        """Whether the policy's trainer clips actions to the task's bounds."""

    @abstractmethod
    def reset(self, seeds: Sequence[int] | None = None) -> None:
        """Start a batch. Without seeds, only end the last one."""


def gather(live: Mask, act: Callable[[int], Tree]) -> Tree:
    """Stack the actions of single rows into a batch, with zeros for the rows that have ended.

    Args:
        live: Which rows are still running. At least one is.
        act: Returns the action of one row, given its index.
    """
    actions = {row: map_leaves(np.array, act(row)) for row in np.flatnonzero(live).tolist()}
    first = next(iter(actions.values()))
    shapes = {tuple(leaf.shape for leaf in leaves(action)) for action in actions.values()}
    if len(shapes) > 1:
        raise PolicyEvalError("the policy returned actions of different shapes for different episodes.")
    zeros = map_leaves(np.zeros_like, first)
    return stack([actions.get(row, zeros) for row in range(len(live))])
