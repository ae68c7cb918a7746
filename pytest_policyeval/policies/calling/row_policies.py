"""Gives a user's callable, or one for each episode, the interface that a driver calls."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pytest_policyeval.arrays.random_streams import Stream
from pytest_policyeval.arrays.trees import Array, Mask, Tree, map_leaves, take
from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.tasks.protocol import Task

from .protocol import DrivenPolicy, RowPolicy, gather
from .token_usage import Usage
from .user_callable import Caller


class BatchedPolicy(RowPolicy):
    """Adapts a user's callable that acts on the whole batch."""

    samples = True

    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self.trainer_clips = caller.trainer_clips

    def reset(self, seeds: Sequence[int]) -> None:
        self._caller.reset(np.array(seeds))

    def act_on(self, observation: Tree, live: Mask) -> Tree:
        return self._caller(observation)

    def act_on_device(self, observation: Tree) -> Tree | None:
        if self._caller.device is None:
            return None
        actions = self._caller.raw_action(observation)
        if actions is None:
            raise PolicyEvalError("the policy returned None. Return the actions.")
        return actions

    def value(self, observation: Tree, live: Mask) -> Any:
        return self._caller.value(observation)

    def usage(self) -> Usage:
        return self._caller.usage()


class PerEpisodePolicies(RowPolicy):
    """Adapts a `PerEpisode`, by making one policy for each row.

    Args:
        factory: Makes a policy, given the task.
        task: The task.
        enter: Enters a context manager, and keeps it open until the batch ends.
        key_stream: The stream of the policies' JAX keys.
    """

    samples = True

    def __init__(
        self, factory: Callable[[Task], Any], task: Task, enter: Callable[[Any], object], key_stream: Stream
    ) -> None:
        self._factory = factory
        self._task = task
        self._enter = enter
        self._key_stream = key_stream

    def reset(self, seeds: Sequence[int]) -> None:
        self._seeds = seeds
        self._acted = False
        self._callers: dict[int, Caller] = {}

    def act_on(self, observation: Tree, live: Mask) -> Tree:
        first_step = not self._acted
        self._acted = True
        actions = gather(live, lambda row: self._caller(row)(_single_observation(observation, row)))
        if first_step:
            self._refuse_shared_state()
        return actions

    def value(self, observation: Tree, live: Mask) -> Any:
        values = np.zeros(len(live))
        for row in np.flatnonzero(live).tolist():
            value = self._caller(row).value(_single_observation(observation, row))
            if value is None:
                return None
            values[row] = checked_values(np.reshape(value, -1), 1)[0]
        return values

    def usage(self) -> Usage:
        total = Usage()
        for caller in self._callers.values():
            total.update(caller.usage())
        return total

    def _caller(self, row: int) -> Caller:
        """Return the row's policy, which is made and reset on first use."""
        if row in self._callers:
            return self._callers[row]
        caller = Caller(self._factory(self._task), sampled=not self.deterministic, key_stream=self._key_stream)
        has_reset = hasattr(caller.policy, "reset")
        if has_reset and any(other.policy is caller.policy for other in self._callers.values()):
            raise PolicyEvalError("PerEpisode's function returned the same policy twice. It must make a new one.")
        self._enter(caller.running())
        caller.reset(self._seeds[row])
        self._callers[row] = caller
        self.trainer_clips = caller.trainer_clips
        return caller

    def _refuse_shared_state(self) -> None:
        seen = set()
        for caller in self._callers.values():
            for part in caller.resets.stateful:
                # A loaded policy is reset whether or not it keeps any state.
                if id(part) in seen and not isinstance(part, DrivenPolicy):
                    raise PolicyEvalError(
                        f"the policies from PerEpisode's function share one {type(part).__name__}, which has a reset, "
                        "so its episodes would share its state. Make a new one inside the function."
                    )
                seen.add(id(part))


def checked_values(values: Any, width: int) -> Array:
    """Return what a value function gave as one float for each row."""
    found = type(values).__name__
    if isinstance(values, np.ndarray):
        if values.dtype.kind in "fiu" and values.shape in ((width,), (width, 1)):
            return values.astype(np.float64).reshape(width)
        found = f"{values.dtype} of shape {values.shape}"
    raise PolicyEvalError(
        f"value() returned {found}, but must give one number for each episode, 0 or more where it is safe. "
        "If that method is something else, rename it."
    )


def _single_observation(observation: Tree, row: int) -> Tree:
    return map_leaves(_as_array, take(observation, row))


def _as_array(leaf: Any) -> Array:
    if isinstance(leaf, str):
        return np.asarray(leaf, object)
    return np.asarray(leaf)
