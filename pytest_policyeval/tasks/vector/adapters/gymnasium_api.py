"""Runs an environment with Gymnasium's vector API, in any autoreset mode."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from pytest_policyeval.arrays.action_spaces import ActionSpace
from pytest_policyeval.arrays.trees import Tree, map_leaves, take, to_host
from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.schema.setup import Notice
from pytest_policyeval.tasks.env_common.contract import checked_reset, checked_step
from pytest_policyeval.tasks.env_common.wrapper_probe import layers_of, probe_wrappers
from pytest_policyeval.tasks.vector.adapter import VectorAdapter, VectorStep
from pytest_policyeval.tasks.vector.backend import convert_like, copy_array, where_rows
from pytest_policyeval.tasks.vector.info import FINAL_OBSERVATION_KEYS, InfoReader
from pytest_policyeval.tasks.vector.task import TensorOptions

from .spaces import declared_actions


class GymnasiumAdapter(VectorAdapter):
    """Adapts `reset(seed=...)` and a `step(action)` that returns five values."""

    def __init__(self, env: Any, width: int, options: TensorOptions) -> None:
        super().__init__(env, width, options)
        self.check_width(env.num_envs)
        mode = getattr(env, "metadata", {}).get("autoreset_mode")
        self._autoreset_mode = str(getattr(mode, "value", mode))
        self._resets_later = self._autoreset_mode in ("NextStep", "Disabled")
        if options.measure and not self._resets_later:
            raise PolicyEvalError(
                "the environment has already reset an ended row when its step() returns, so measure would read the "
                "next episode. Make it with the autoreset mode NextStep or Disabled, or if it resets only on the step "
                "after, say so in its metadata['autoreset_mode']."
            )

    @staticmethod
    def recognises(env: Any) -> bool:
        return getattr(env, "num_envs", None) is not None and hasattr(env, "step")

    def action_space(self) -> ActionSpace:
        return declared_actions(self.env, self.width)

    def reset(self, seeds: Sequence[int]) -> Tree:
        first, _ = checked_reset(self.env, seeds[0])
        self._observation: Tree = self.copy_observation(first)
        self._info = InfoReader(self.width)
        return self._observation

    def step(self, action: Tree) -> VectorStep:
        observation, reward, terminated, truncated, info = checked_step(self.env, action)
        observation = self.copy_observation(observation)
        reward = self.column(reward, "reward")
        terminated = self.flags(terminated)
        truncated = self.flags(truncated)
        done = terminated | truncated
        self._observation, unseen = self._last_observation(observation, done, info)
        values, present = self._info.read(info, done)
        measured = self.measure(self.env)
        if self._autoreset_mode == "Disabled" and done.any():
            # The reset may write into the arrays that the step returned.
            reward, values, present = map_leaves(copy_array, (reward, values, present))
            self.env.reset(options={"reset_mask": done})
        return VectorStep(self._observation, reward, terminated, truncated, unseen, values, present, measured=measured)

    def _last_observation(self, observation: Tree, done: Any, info: Mapping[str, Any]) -> tuple[Tree, Any]:
        """Return the observation with each ending row's last one, and the rows for which that is unknown."""
        final = next((info[key] for key in FINAL_OBSERVATION_KEYS if key in info), None)
        if final is None and not self._resets_later:
            return where_rows(done, self._observation, observation), done
        if isinstance(final, np.ndarray) and final.dtype == object:
            for row in np.flatnonzero(convert_like(final, done)).tolist():
                _write_row(observation, row, final[row])
        elif final is not None:
            observation = where_rows(done, final, observation)
        no_rows = done & False
        return observation, no_rows

    def notices(self, random_action: Callable[[], Tree]) -> list[Notice]:
        layers = layers_of(self.env)
        found = probe_wrappers(layers, lambda: self.env.reset(seed=0), random_action)
        # A SyncVectorEnv's rows are environments with wrappers of their own.
        rows = getattr(layers[-1], "envs", None)
        if isinstance(rows, list) and rows:
            first = rows[0]
            found += probe_wrappers(
                layers_of(first), lambda: first.reset(seed=0), lambda: take(to_host(random_action()), 0)
            )
        return found


def _write_row(batch: Tree, row: int, single: Tree) -> None:
    def write(batch_leaf: Any, single_leaf: Any) -> None:
        batch_leaf[row] = convert_like(batch_leaf, single_leaf)

    map_leaves(write, batch, single)
