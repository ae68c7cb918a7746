"""Policies that act on one episode at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pytest_policyeval.arrays.trees import Mask, Tree, leaves, map_leaves, stack
from pytest_policyeval.base.errors import PolicyEvalError

from .token_usage import Usage


class RowPolicy(ABC):
    """A policy of ours that pays for each row, and so is told which rows are still running."""

    #: Whether it can sample its actions. If so, the driver sets `deterministic`.
    samples = False
    deterministic = True
    #: The rows whose last action it had to clip by itself.
    clipped: Mask | None = None
    #: Whether its trainer clips actions to the task's bounds. If not, the evaluation must not clip them either.
    trainer_clips = True

    @abstractmethod
    def reset(self, seeds: Sequence[int]) -> None: ...

    @abstractmethod
    def act_on(self, observation: Tree, live: Mask) -> Tree:
        """Numpy actions for a batch. Those of rows that are not live are never used."""

    def act_on_device(self, observation: Tree) -> Tree | None:
        """Tensors for tensors, with no wait for their device. None where it cannot act so."""
        return None

    def value(self, observation: Tree, live: Mask) -> Any:
        """Right after the reset: each row's value, which changes no later action. None where it has none."""
        return None

    def usage(self) -> Usage:
        """What it has used since the reset, if it says."""
        return Usage()

    def close(self) -> None:  # noqa: B027
        """Let go of connections."""


class DrivenPolicy(ABC):
    """A policy that has a driver of its own, as what `load_policy` returns does."""

    @property
    @abstractmethod
    def _trainer_clips(self) -> bool: ...

    @abstractmethod
    def reset(self, seeds: Sequence[int] | None = None) -> None:
        """Start a batch. Without seeds, only end the last one."""


def gather(live: Mask, act: Callable[[int], Tree]) -> Tree:
    """A batch of actions from `act(row)` for each live row, with zeros in the others."""
    actions = {row: map_leaves(np.array, act(row)) for row in np.flatnonzero(live).tolist()}
    first = next(iter(actions.values()))
    if len({tuple(leaf.shape for leaf in leaves(action)) for action in actions.values()}) > 1:
        raise PolicyEvalError("the policy returned actions of different shapes for different episodes.")
    blank = map_leaves(np.zeros_like, first)
    return stack([actions.get(row, blank) for row in range(len(live))])


class PerEpisode:
    """A policy that is written for one episode: `factory(task)` makes a fresh one for each.

    It is given single observations and returns single actions. Its `reset()` or `reset(seed)` is called first.
    """

    def __init__(self, factory: Callable[[Any], Any]) -> None:
        if not callable(factory):
            raise PolicyEvalError(f"PerEpisode takes a function of the task that makes a policy, not {factory!r}.")
        self._factory = factory
        self.__name__ = getattr(factory, "__name__", type(factory).__name__).replace("<lambda>", "PerEpisode")
