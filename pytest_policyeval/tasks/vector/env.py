"""Gives Gymnasium's vector `step` and `step_tensor` one interface.

A step never shows anything of a row's next episode. Values stay in the environment's own
library, as numpy arrays or torch tensors.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from pytest_policyeval.arrays.trees import Tree, leaves, map_leaves
from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.tasks.env_common.contract import (
    checked_reset,
    checked_step,
    checked_step_tensor,
    is_reset_result,
)

from .backend import convert_like, copy_array, where_rows
from .info import FINAL_OBSERVATION_KEYS, InfoReader


class VectorStep(NamedTuple):
    """The result of one step of a vector environment."""

    observation: Tree
    reward: Any
    terminated: Any
    truncated: Any
    # The rows that ended without giving their last observation. They show the previous one.
    unseen: Any
    info: Mapping[str, Any]
    # For each key of `info` that some rows may lack, a mask of the rows that have it.
    present: Mapping[str, Any]
    margins: tuple[Any, Any] | None = None


class VectorEnv:
    """Checks a new vector environment, resets it, and steps it."""

    def __init__(self, env: Any, width: int, seed: int) -> None:
        self.env = env
        self._width = width
        #: Whether the environment has `step_tensor`, which returns the margins.
        self.has_margins = hasattr(env, "step_tensor")
        self._check_interface()
        _refuse_learning_statistics(env)
        mode = getattr(env, "metadata", {}).get("autoreset_mode")
        self._autoreset_mode = str(getattr(mode, "value", mode))
        if self.has_margins:
            first = env.reset()
        else:
            first = checked_reset(env, seed)
        if is_reset_result(first):
            first = first[0]
        self.observation: Tree = self._copy_observation(first)
        self._info = InfoReader(width)

    def _check_interface(self) -> None:
        if self.has_margins:
            rows = getattr(self.env, "num_envs", self._width)
        else:
            rows = getattr(self.env, "num_envs", None)
        if rows is None or not (self.has_margins or hasattr(self.env, "step")):
            raise PolicyEvalError(
                f"TensorTask's function returned a {type(self.env).__name__}, which has neither step_tensor() "
                "nor num_envs and step(). For a single environment, use GymTask."
            )
        if rows != self._width:
            raise PolicyEvalError(f"TensorTask's function was asked for {self._width} environments, and made {rows}.")

    def step(self, action: Tree) -> VectorStep:
        """Step every row."""
        if self.has_margins:
            return self._step_tensor(action)
        return self._step_gymnasium(action)

    def _step_tensor(self, action: Tree) -> VectorStep:
        observation, safety, dones, timeouts, target = checked_step_tensor(self.env, action)
        observation = self._copy_observation(observation)
        # The safety margin is also the reward.
        safety = self._column(safety, "reward")
        dones = self._flags(dones)
        truncated = self._flags(timeouts)
        done = dones | truncated
        self.observation = where_rows(done, self.observation, observation)
        if target is not None:
            target = self._column(target, "l")
        return VectorStep(
            observation=self.observation,
            reward=safety,
            terminated=dones & ~truncated,
            truncated=truncated,
            unseen=done,
            info={},
            present={},
            margins=(safety, target),
        )

    def _step_gymnasium(self, action: Tree) -> VectorStep:
        observation, reward, terminated, truncated, info = checked_step(self.env, action)
        observation = self._copy_observation(observation)
        reward = self._column(reward, "reward")
        terminated = self._flags(terminated)
        truncated = self._flags(truncated)
        done = terminated | truncated
        self.observation, unseen = self._last_observation(observation, done, info)
        values, present = self._info.read(info, done)
        if self._autoreset_mode == "Disabled" and done.any():
            # The reset may write into the arrays that the step returned.
            reward, values, present = map_leaves(copy_array, (reward, values, present))
            self.env.reset(options={"reset_mask": done})
        return VectorStep(self.observation, reward, terminated, truncated, unseen, values, present)

    def _last_observation(self, observation: Tree, done: Any, info: Mapping[str, Any]) -> tuple[Tree, Any]:
        """Return the observation with each ending row's last one, and the rows for which that is unknown."""
        final = next((info[key] for key in FINAL_OBSERVATION_KEYS if key in info), None)
        if final is None and self._autoreset_mode not in ("NextStep", "Disabled"):
            return where_rows(done, self.observation, observation), done
        if isinstance(final, np.ndarray) and final.dtype == object:
            for row in np.flatnonzero(convert_like(final, done)).tolist():
                _write_row(observation, row, final[row])
        elif final is not None:
            observation = where_rows(done, final, observation)
        no_rows = done & False
        return observation, no_rows

    def _flags(self, values: Any) -> Any:
        return self._column(values, "ending flags") != 0

    def _column(self, values: Any, what: str) -> Any:
        """Return `values` as one number for each row."""
        if not torch.is_tensor(values):
            values = np.asarray(values)
        if tuple(values.shape) not in ((self._width,), (self._width, 1)):
            raise PolicyEvalError(
                f"the environment's {what} has shape {tuple(values.shape)}, but must have ({self._width},)."
            )
        return values.reshape(self._width)

    def _copy_observation(self, observation: Tree) -> Tree:
        """Check the observation and copy it, because environments write each one into the same buffer."""
        for leaf in leaves(observation):
            numbers = torch.is_tensor(leaf) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind in "fiub")
            if not numbers or leaf.shape[:1] != (self._width,):
                raise PolicyEvalError(
                    f"an observation holds a {type(leaf).__name__} of shape {tuple(getattr(leaf, 'shape', ()))}, but "
                    f"must be tensors or arrays of numbers with a row for each of {self._width} environments."
                )
        return map_leaves(copy_array, observation)


def _write_row(batch: Tree, row: int, single: Tree) -> None:
    def write(batch_leaf: Any, single_leaf: Any) -> None:
        batch_leaf[row] = convert_like(batch_leaf, single_leaf)

    map_leaves(write, batch, single)


def _own_attributes(env: Any) -> Mapping[str, Any]:
    """Return a layer's own attributes.

    A wrapper's `getattr` would also find those of the layers inside.
    """
    return getattr(env, "__dict__", {})


def _inner_env(env: Any) -> Any:
    attributes = _own_attributes(env)
    return attributes.get("venv", attributes.get("env"))


def _has_statistics(env: Any) -> bool:
    attributes = _own_attributes(env)
    return "obs_mean" in attributes or "obs_rms" in attributes


def has_normalising_wrapper(env: Any) -> bool:
    """Return whether one of the environment's wrappers keeps observation statistics."""
    inner = _inner_env(env)
    if inner is None:
        return False
    return _has_statistics(env) or has_normalising_wrapper(inner)


def _refuse_learning_statistics(env: Any) -> None:
    while env is not None:
        for attribute in ("training", "_update_running_mean"):
            if _has_statistics(env) and _own_attributes(env).get(attribute):
                raise PolicyEvalError(
                    f"{type(env).__name__} is still updating its observation statistics, so the policy "
                    "would not see what it was trained on. Load the statistics from training, and set "
                    f"its {attribute.removeprefix('_')} to False."
                )
        env = _inner_env(env)
