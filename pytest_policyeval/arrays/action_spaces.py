"""Defines what a task accepts as an action. An action of the wrong shape is never broadcast."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from pytest_policyeval.base.errors import PolicyEvalError, choices
from pytest_policyeval.base.validation import MAX_STEPS, whole_number

from .trees import Array, Mask, Tree


class ActionSpace(Protocol):
    """Checks, clips and makes the actions of one task."""

    def accept(self, action: Tree, live: Mask) -> Tree:
        """Return the policy's actions for a batch, or raise an error that names both shapes."""

    def clip(self, action: Tree) -> tuple[Tree, Mask | None]:
        """Return a copy within the bounds, and a mask of the rows that this changed, or None."""

    def zero(self) -> Tree:
        """Return the action, for one episode, that is nearest to doing nothing."""

    def sample(self, rng: np.random.Generator) -> Tree:
        """Return a uniform random action for one episode."""


def _check_numbers(action: Tree, expected: tuple[int, ...], advice: str = "") -> Array:
    """Return `action`, after checking that it is an array of numbers of the expected shape."""
    if not isinstance(action, np.ndarray):
        raise _not_numbers(f"a {type(action).__name__}", expected)
    if action.dtype.kind not in "fiub":
        raise _not_numbers(f"an array of {action.dtype}", expected)
    if action.shape == expected:
        return action
    without_second_axis = action.shape[:1] + action.shape[2:]
    if len(expected) > 1 and without_second_axis == expected:
        advice = f"If these are chunks of {action.shape[1]} actions, say how many to run with the chunk option."
    raise PolicyEvalError(
        f"the policy returned actions of shape {action.shape}, but the task takes {expected}, a row for each "
        f"episode of the batch. {advice or 'Check that the checkpoint was trained on this task.'}"
    )


def _not_numbers(found: str, expected: tuple[int, ...]) -> PolicyEvalError:
    return PolicyEvalError(
        f"the policy returned {found}, but the task takes numbers of shape {expected}. Return the actions alone."
    )


@dataclass(frozen=True, eq=False)
class Continuous:
    """Actions that are floats from `low` to `high`. A bound may be infinite."""

    low: Array
    high: Array
    # The bounds for each batch width and dtype, which saves broadcasting and casting at each step.
    _batch_bounds: dict[tuple[int, Any], list[Array]] = field(default_factory=dict, init=False, repr=False)

    def accept(self, action: Tree, live: Mask) -> Tree:
        action = _check_numbers(action, (len(live), *self.low.shape))
        # Floats keep their precision: rounding them would change a chaotic episode.
        if action.dtype.char in "fd":
            return action
        return action.astype(self.low.dtype)

    def clip(self, action: Tree) -> tuple[Tree, Mask | None]:
        key = (len(action), action.dtype)
        if key not in self._batch_bounds:
            with np.errstate(over="ignore"):
                self._batch_bounds[key] = [
                    np.full(action.shape, bound, action.dtype) for bound in (self.low, self.high)
                ]
        low, high = self._batch_bounds[key]
        clipped = np.minimum(np.maximum(action, low), high)
        if clipped.tobytes() == action.tobytes():
            return clipped, None
        return clipped, (clipped != action).reshape(len(action), -1).any(axis=1)

    def zero(self) -> Tree:
        return np.clip(np.zeros_like(self.low), self.low, self.high)

    def sample(self, rng: np.random.Generator) -> Tree:
        # An infinite bound is replaced by one that is 1 away from the zero action.
        low = np.where(np.isfinite(self.low), self.low, self.zero() - 1)
        high = np.where(np.isfinite(self.high), self.high, self.zero() + 1)
        return (low + (high - low) * rng.random(low.shape)).astype(self.low.dtype)


@dataclass(frozen=True, eq=False)
class Discrete:
    """Actions that are integers from `low` to `high`, both included."""

    low: Array
    high: Array

    def accept(self, action: Tree, live: Mask) -> Tree:
        advice = "Discrete actions are integers: return the chosen action, such as logits.argmax(-1)."
        action = _check_numbers(action, (len(live), *self.low.shape), advice)
        if action.dtype.kind == "f":
            raise PolicyEvalError(f"the policy returned {action.dtype} actions. {advice}")
        outside = ((action < self.low) | (action > self.high)).reshape(len(live), -1).any(axis=1) & live
        if outside.any():
            raise PolicyEvalError(
                f"the policy chose action {action[outside][0]}, but the task's run from {self.low} to {self.high}. "
                "Check that the checkpoint was trained on this task."
            )
        return action.astype(self.low.dtype)

    def clip(self, action: Tree) -> tuple[Tree, Mask | None]:
        return action, None

    def zero(self) -> Tree:
        return np.clip(np.zeros_like(self.low), self.low, self.high)

    def sample(self, rng: np.random.Generator) -> Tree:
        return rng.integers(self.low, self.high, endpoint=True)


@dataclass(frozen=True, eq=False)
class Named:
    """Actions that are a dict, with a space for each key."""

    parts: Mapping[str, ActionSpace]

    def accept(self, action: Tree, live: Mask) -> Tree:
        if not isinstance(action, Mapping):
            found = f"a {type(action).__name__}"
        elif set(action) != set(self.parts):
            found = f"the keys {choices(action)}"
        else:
            return {key: part.accept(action[key], live) for key, part in self.parts.items()}
        raise PolicyEvalError(f"the policy returned {found}, but the task takes a dict of {choices(self.parts)}.")

    def clip(self, action: Tree) -> tuple[Tree, Mask | None]:
        clipped = {}
        changed = []
        for key, part in self.parts.items():
            clipped[key], rows = part.clip(action[key])
            if rows is not None:
                changed.append(rows)
        if not changed:
            return clipped, None
        return clipped, np.logical_or.reduce(changed)

    def zero(self) -> Tree:
        return {key: part.zero() for key, part in self.parts.items()}

    def sample(self, rng: np.random.Generator) -> Tree:
        return {key: part.sample(rng) for key, part in self.parts.items()}


@dataclass(frozen=True, eq=False)
class Undeclared:
    """The actions of a task that has its own `act` and no `action_size`: a vector or an integer for each row."""

    controls: int

    def accept(self, action: Tree, live: Mask) -> Tree:
        advice = "If the task's act() takes another size, set action_size on the task."
        if isinstance(action, np.ndarray) and action.shape == (len(live),) and action.dtype.kind in "iu":
            return action
        # Any size is accepted but one column, which numpy would silently broadcast to every control.
        size = self.controls
        if isinstance(action, np.ndarray) and action.ndim == 2 and (action.shape[1] > 1 or self.controls == 0):
            size = action.shape[1]
        return _check_numbers(action, (len(live), size), advice)

    def clip(self, action: Tree) -> tuple[Tree, Mask | None]:
        return action.copy(), None

    def zero(self) -> Tree:
        return np.zeros(self._size())

    def sample(self, rng: np.random.Generator) -> Tree:
        return rng.uniform(-1, 1, self._size())

    def _size(self) -> int:
        if not self.controls:
            raise PolicyEvalError(
                "the model has no actuators to tell the size of an action. Set action_size on the task."
            )
        return self.controls


def bounded(what: str, size: int, bounds: Any) -> Continuous:
    """Return the space for a task's size and bounds. `what` is "action" or "disturbance"."""
    low, high = np.full(size, -np.inf), np.full(size, np.inf)
    if bounds is not None:
        try:
            low[:], high[:] = bounds
        except (TypeError, ValueError):
            low[:] = np.nan  # This fails the check below.
        if not (low <= high).all():
            raise PolicyEvalError(
                f"{what}_bounds must be (low, high), each one number or {size}, not {bounds!r}. "
                f"If {what}s have another size, set {what}_size too."
            )
    return Continuous(low, high)


def disturbance_space(actions: ActionSpace, size: int | None, bounds: Any) -> ActionSpace:
    """Return an adversary's action space, which is the policy's unless a size or bounds are given."""
    if size is None and bounds is None:
        return actions
    if size is None:
        if isinstance(bounds, tuple | list) and np.ndim(bounds[0]):
            size = np.size(bounds[0])
        else:
            size = np.size(actions.zero())
    return bounded("disturbance", whole_number(size, "disturbance_size", 1, MAX_STEPS), bounds)
