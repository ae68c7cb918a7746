"""What a task accepts as an action. Nothing is ever broadcast."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from pytest_policyeval.base.errors import PolicyEvalError, choices
from pytest_policyeval.base.validation import MAX_STEPS, whole_number

from .trees import Array, Mask, Tree


class ActionSpace(Protocol):
    def accept(self, action: Tree, live: Mask) -> Tree:
        """The policy's answer for a batch, or an error that names both shapes."""

    def clip(self, action: Tree) -> tuple[Tree, Mask | None]:
        """A copy within the bounds, and the rows that this changed, if any."""

    def zero(self) -> Tree:
        """One episode's action that is nearest to doing nothing."""

    def sample(self, rng: np.random.Generator) -> Tree:
        """One episode's action, uniform within the bounds."""


def _numbers(action: Tree, expected: tuple[int, ...], advice: str = "") -> Array:
    if not isinstance(action, np.ndarray) or action.dtype.kind not in "fiub":
        found = f"an array of {action.dtype}" if isinstance(action, np.ndarray) else f"a {type(action).__name__}"
        raise PolicyEvalError(
            f"the policy returned {found}, but the task takes numbers of shape {expected}. Return the actions alone."
        )
    if action.shape != expected:
        if action.ndim == len(expected) + 1 and (len(action), *action.shape[2:]) == expected and len(expected) > 1:
            advice = f"If these are chunks of {action.shape[1]} actions, say how many to run with the chunk option."
        raise PolicyEvalError(
            f"the policy returned actions of shape {action.shape}, but the task takes {expected}, a row for each "
            f"episode of the batch. {advice or 'Check that the checkpoint was trained on this task.'}"
        )
    return action


@dataclass(frozen=True, eq=False)
class Continuous:
    low: Array
    high: Array
    # The bounds in the shape and type of a batch of actions, which spares numpy broadcasting and casting at each step.
    _fitted: dict[tuple[int, Any], list[Array]] = field(default_factory=dict, init=False, repr=False)

    def accept(self, action: Tree, live: Mask) -> Tree:
        action = _numbers(action, (len(live), *self.low.shape))
        # Floats keep their precision: rounding them would change a chaotic episode.
        return action if action.dtype.char in "fd" else action.astype(self.low.dtype)

    def clip(self, action: Tree) -> tuple[Tree, Mask | None]:
        if (kind := (len(action), action.dtype)) not in self._fitted:
            with np.errstate(over="ignore"):
                self._fitted[kind] = [np.full(action.shape, end, action.dtype) for end in (self.low, self.high)]
        low, high = self._fitted[kind]
        clipped = np.minimum(np.maximum(action, low), high)
        if clipped.tobytes() == action.tobytes():
            return clipped, None
        return clipped, (clipped != action).reshape(len(action), -1).any(axis=1)

    def zero(self) -> Tree:
        return np.clip(np.zeros_like(self.low), self.low, self.high)

    def sample(self, rng: np.random.Generator) -> Tree:
        low = np.where(np.isfinite(self.low), self.low, self.zero() - 1)
        high = np.where(np.isfinite(self.high), self.high, self.zero() + 1)
        return (low + (high - low) * rng.random(low.shape)).astype(self.low.dtype)


@dataclass(frozen=True, eq=False)
class Discrete:
    """Integers from `low` to `high`, both included."""

    low: Array
    high: Array

    def accept(self, action: Tree, live: Mask) -> Tree:
        advice = "Discrete actions are integers: return the chosen action, such as logits.argmax(-1)."
        action = _numbers(action, (len(live), *self.low.shape), advice)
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
    parts: Mapping[str, ActionSpace]

    def accept(self, action: Tree, live: Mask) -> Tree:
        if not isinstance(action, Mapping) or set(action) != set(self.parts):
            found = f"the keys {choices(action)}" if isinstance(action, Mapping) else f"a {type(action).__name__}"
            raise PolicyEvalError(f"the policy returned {found}, but the task takes a dict of {choices(self.parts)}.")
        return {key: part.accept(action[key], live) for key, part in self.parts.items()}

    def clip(self, action: Tree) -> tuple[Tree, Mask | None]:
        results = {key: part.clip(action[key]) for key, part in self.parts.items()}
        changed = [rows for _, rows in results.values() if rows is not None]
        return {key: value for key, (value, _) in results.items()}, np.logical_or.reduce(changed) if changed else None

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
        # One column is the only wrong size that numpy would spread over the controls without a word.
        free = isinstance(action, np.ndarray) and action.ndim == 2 and (action.shape[1] > 1 or self.controls == 0)
        return _numbers(action, (len(live), action.shape[1] if free else self.controls), advice)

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
    """From a task's `action_size` and `action_bounds`, or those of another `what`."""
    low, high = np.full(size, -np.inf), np.full(size, np.inf)
    if bounds is not None:
        try:
            low[:], high[:] = bounds
        except (TypeError, ValueError):
            low[:] = np.nan
        if not (low <= high).all():
            raise PolicyEvalError(
                f"{what}_bounds must be (low, high), each one number or {size}, not {bounds!r}. "
                f"If {what}s have another size, set {what}_size too."
            )
    return Continuous(low, high)


def disturbance_space(actions: ActionSpace, size: int | None, bounds: Any) -> ActionSpace:
    """An adversary acts as the policy does, unless the task says otherwise."""
    if size is None and bounds is None:
        return actions
    if size is None:
        size = (
            np.size(bounds[0]) if isinstance(bounds, tuple | list) and np.ndim(bounds[0]) else np.size(actions.zero())
        )
    return bounded("disturbance", whole_number(size, "disturbance_size", 1, MAX_STEPS), bounds)
