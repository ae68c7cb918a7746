"""The two contracts of vector environments as one, in which a step shows nothing of a row's next episode.

Values are of the environment's own kind: numpy arrays or torch tensors.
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

_FINAL_OBSERVATION = ("final_obs", "final_observation")
_NUMBER = (int, float, np.number, np.bool_)


class VectorStep(NamedTuple):
    observation: Tree
    reward: Any
    terminated: Any
    truncated: Any
    # The rows that have ended and kept their last observation back. They show the one before.
    unseen: Any
    info: Mapping[str, Any]
    # Key of `info` -> the rows that it is about, where that is not all.
    present: Mapping[str, Any]
    margins: tuple[Any, Any] | None = None


class VectorEnv:
    def __init__(self, env: Any, width: int, seed: int) -> None:
        self.env, self._width = env, width
        self.has_margins = hasattr(env, "step_tensor")
        rows = getattr(env, "num_envs", width if self.has_margins else None)
        if rows is None or not (self.has_margins or hasattr(env, "step")):
            raise PolicyEvalError(
                f"TensorTask's function returned a {type(env).__name__}, which has neither step_tensor() nor num_envs "
                "and step(). For a single environment, use GymTask."
            )
        if rows != width:
            raise PolicyEvalError(f"TensorTask's function was asked for {width} environments, and made {rows}.")
        _refuse_learning_statistics(env)
        mode = getattr(env, "metadata", {}).get("autoreset_mode")
        self._mode = str(getattr(mode, "value", mode))
        first = env.reset() if self.has_margins else checked_reset(env, seed)
        self.observation: Tree = self._copied(first[0] if is_reset_result(first) else first)
        self._info: dict[str, Any] = {}

    def step(self, action: Tree) -> VectorStep:
        answer = checked_step_tensor(self.env, action) if self.has_margins else checked_step(self.env, action)
        observation, reward = self._copied(answer[0]), self._column(answer[1], "reward")
        first, truncated = (self._column(flags, "ending flags") != 0 for flags in answer[2:4])
        done = first | truncated
        if self.has_margins:
            self.observation = _chosen(done, self.observation, observation)
            target = None if answer[4] is None else self._column(answer[4], "l")
            return VectorStep(self.observation, reward, first & ~truncated, truncated, done, {}, {}, (reward, target))
        self.observation, unseen = self._last_observation(observation, done, answer[4])
        step = VectorStep(self.observation, reward, first, truncated, unseen, *self._last_info(answer[4], done))
        if self._mode == "Disabled" and done.any():
            # The reset may write into the arrays that the step returned.
            kept = {name: map_leaves(_copy, getattr(step, name)) for name in ("reward", "info", "present")}
            step = step._replace(**kept)
            self.env.reset(options={"reset_mask": done})
        return step

    def _last_observation(self, observation: Tree, done: Any, info: Mapping[str, Any]) -> tuple[Tree, Any]:
        final = next((info[key] for key in _FINAL_OBSERVATION if key in info), None)
        if final is None and self._mode not in ("NextStep", "Disabled"):
            return _chosen(done, self.observation, observation), done
        if isinstance(final, np.ndarray) and final.dtype == object:
            for row in np.flatnonzero(_like(final, done)).tolist():
                map_leaves(lambda all_, own, row=row: all_.__setitem__(row, _like(all_, own)), observation, final[row])
        elif final is not None:
            observation = _chosen(done, final, observation)
        return observation, done & False

    def _last_info(self, info: Mapping[str, Any], done: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        now, final = self._entries(info), info.get("final_info")
        if final is not None and not isinstance(final, Mapping):
            raise PolicyEvalError("info['final_info'] must be a dict of arrays, as in Gymnasium 1.1 and later.")
        last = now if final is None else self._entries(final)
        # A key stays once it has been seen: rows that are starting over lack it, and soon that may be all of them.
        values, present = {}, {}
        for key in {**self._info, **now, **last}:
            template = (last.get(key) or now.get(key) or (self._info[key],))[0]
            absent = (template, _like(template, done & False))
            value, rows = now.get(key, absent)
            if final is not None:
                ending, ending_rows = last.get(key, absent)
                value = _chosen(done, ending, value)
                rows = _chosen(done, *(_like(template, done | True) if r is None else r for r in (ending_rows, rows)))
            if rows is not None:
                present[key] = rows
                # Gymnasium fills in zeros, and a margin of zero is safe.
                # Any other type gets Gymnasium's zero, and never the value from an earlier step.
                filler = value * np.nan if "float" in str(value.dtype) else _zeros_like(value)
                value = _chosen(rows, value, filler)
            values[key] = value
        self._info = values
        return values, present

    def _entries(self, info: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
        """Key -> (numbers for each row, the rows that have them or None)."""
        entries = {}
        for key, value in info.items():
            if (
                key in _FINAL_OBSERVATION
                or str(key).startswith("_")
                or getattr(value, "shape", ())[:1] != (self._width,)
            ):
                continue
            rows = info.get(f"_{key}")
            if isinstance(value, np.ndarray) and value.dtype == object:
                if not all(each is None or isinstance(each, _NUMBER) for each in value):
                    continue
                given = np.array([each is not None for each in value])
                rows = given if rows is None else given & _like(given, rows)
                value = np.array([False if each is None else each for each in value])
            if torch.is_tensor(value) or value.dtype.kind in "fiub":
                entries[key] = (value, None if rows is None else _like(value, rows))
        return entries

    def _column(self, values: Any, what: str) -> Any:
        values = values if torch.is_tensor(values) else np.asarray(values)
        if tuple(values.shape) not in ((self._width,), (self._width, 1)):
            raise PolicyEvalError(
                f"the environment's {what} has shape {tuple(values.shape)}, but must have ({self._width},)."
            )
        return values.reshape(self._width)

    def _copied(self, observation: Tree) -> Tree:
        """Environments write every observation into one buffer."""
        for leaf in leaves(observation):
            numbers = torch.is_tensor(leaf) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind in "fiub")
            if not numbers or leaf.shape[:1] != (self._width,):
                raise PolicyEvalError(
                    f"an observation holds a {type(leaf).__name__} of shape {tuple(getattr(leaf, 'shape', ()))}, but "
                    f"must be tensors or arrays of numbers with a row for each of {self._width} environments."
                )
        return map_leaves(_copy, observation)


def _copy(values: Any) -> Any:
    return values.detach().clone() if torch.is_tensor(values) else values.copy()


def _zeros_like(values: Any) -> Any:
    return torch.zeros_like(values) if torch.is_tensor(values) else np.zeros_like(values)


def _like(other: Any, values: Any) -> Any:
    if torch.is_tensor(other):
        return torch.as_tensor(values, device=other.device)
    return values.numpy(force=True) if torch.is_tensor(values) else np.asarray(values)


def _chosen(rows: Any, first: Tree, second: Tree) -> Tree:
    """`first` in these rows, and `second` in the others."""

    def choose(no: Any, yes: Any) -> Any:
        where: Any = torch.where if torch.is_tensor(no) else np.where
        return where(_like(no, rows).reshape(-1, *[1] * (no.ndim - 1)), _like(no, yes), no)

    return map_leaves(choose, second, first)


def has_normalising_wrapper(env: Any) -> bool:
    own = getattr(env, "__dict__", {})
    inner = own.get("venv", own.get("env"))
    if inner is None:
        return False
    return bool({"obs_mean", "obs_rms"} & set(own)) or has_normalising_wrapper(inner)


def _refuse_learning_statistics(env: Any) -> None:
    while env is not None:
        own = getattr(env, "__dict__", {})
        if {"obs_mean", "obs_rms"} & set(own) and (own.get("training") or own.get("_update_running_mean")):
            switch = "training" if own.get("training") else "update_running_mean"
            raise PolicyEvalError(
                f"{type(env).__name__} is still updating its observation statistics, so the policy would not see what "
                f"it was trained on. Load the statistics from training, and set its {switch} to False."
            )
        env = own.get("venv", own.get("env"))
