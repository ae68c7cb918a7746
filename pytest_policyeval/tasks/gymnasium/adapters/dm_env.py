"""Drives a `dm_env.Environment`, such as those of dm_control's suite and composer."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from pytest_policyeval.arrays.trees import Tree
from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.tasks.env_common.classes import derives_from
from pytest_policyeval.tasks.env_common.spaces import action_space
from pytest_policyeval.tasks.gymnasium.mujoco_state import mujoco_data

from .base import EnvAdapter, Transition


def _is_dm_env(value: object) -> bool:
    return derives_from(value, "dm_env", "Environment")


class DmEnvAdapter(EnvAdapter):
    """The adapter of a dm_env environment, with or without wrappers."""

    engine = "dm_env"
    # Whether the last step was the episode's last because time ran out.
    _timed_out = False

    @staticmethod
    def recognises(env: object) -> bool:
        return _is_dm_env(env)

    @staticmethod
    def _unwrap(env: Any) -> Any:
        # dm_env has no wrapper class. These are the names under which dm_control's and Acme's keep what they wrap.
        for name in ("_env", "_environment", "env"):
            inner = vars(env).get(name)
            if _is_dm_env(inner):
                return DmEnvAdapter._unwrap(inner)
        return env

    def action_space(self) -> Any:
        return _space_of(self.env.action_spec())

    def task_object(self) -> Any:
        if derives_from(self.core, "dm_control", "Environment"):
            return self.core.task
        return self.core

    def prepare_for_inspection(self) -> None:
        self.seed(0)
        self.reset(0)

    def step_seconds(self) -> float | None:
        if not hasattr(self.core, "control_timestep"):
            return None
        seconds = float(self.core.control_timestep())
        data = mujoco_data(self.core)
        if self.env is self.core or data is None:
            return seconds
        # A wrapper may repeat each action, and only the simulator's clock shows that.
        before = data.time
        self.env.step(action_space(self.action_space()).zero())
        repeats = round((data.time - before) / seconds)
        return float(repeats * seconds) or None

    def time_limit(self) -> int | None:
        # A wrapper may count steps in its own way, and composer counts seconds, with their rounding errors.
        limit = getattr(self.core, "_step_limit", math.inf)
        if self.env is not self.core or not math.isfinite(limit):
            return None
        return math.ceil(limit)

    def reached_time_limit(self, at_least: int) -> bool:
        # `max_steps` is either the same limit, and is tested first, or a later one.
        return self._timed_out and not at_least

    def seed(self, seed: int) -> None:
        # The suite keeps its generator on the task, and composer on the environment.
        task = getattr(self.core, "task", None)
        for generator in (getattr(task, "random", None), getattr(self.core, "random_state", None)):
            if isinstance(generator, np.random.RandomState):
                generator.seed(seed)

    def reset(self, seed: int) -> tuple[Tree, Mapping[str, Any]]:
        first = self.env.reset()
        # dm_control lets objects settle with its checks off, and raises if the state that it starts from is bad.
        data = mujoco_data(self.core)
        if data is not None and hasattr(self.core, "physics"):
            data.warning.number[:] = 0
        return first.observation, {}

    def step(self, action: Tree) -> Transition:
        step = self.env.step(action)
        if step.first():
            raise PolicyEvalError(
                "the environment started a new episode in the middle of one. Let it return a last time step instead."
            )
        if step.reward is None or np.size(step.reward) != 1:
            raise PolicyEvalError(
                f"the environment's reward is {step.reward!r}, but must be one number. Wrap it so that it gives one."
            )
        terminated = bool(step.last()) and self._is_terminal(step)
        self._timed_out = bool(step.last()) and not terminated
        return Transition(step.observation, step.reward, terminated, self._timed_out, {})

    def _is_terminal(self, last_step: Any) -> bool:
        """Return whether the task ended the episode, and not the clock."""
        if last_step.discount is not None and not np.any(last_step.discount):
            return True
        # dm_control's tasks may end an episode with a discount of 1, as a time limit does.
        core = self.core
        if not getattr(core, "_reset_next_step", False):
            return False
        if derives_from(core, "dm_control", "_CommonEnvironment"):
            return bool(core.task.should_terminate_episode(core.physics))
        if derives_from(core, "dm_control", "Environment"):
            return bool(core._step_count < core._step_limit)
        return False

    def observe_again(self, data: Any) -> Tree | None:
        core = self.core
        if not derives_from(core, "dm_control", "Environment"):
            return super().observe_again(data)
        core.physics.after_reset()
        # Composer's tasks have no such method.
        if not hasattr(core.task, "get_observation"):
            return None
        return core.task.get_observation(core.physics)

    def observation_in(self, reset_result: Any) -> Tree:
        return reset_result.observation

    def with_observation(self, reset_result: Any, observation: Tree) -> Any:
        return reset_result._replace(observation=observation)


def _space_of(spec: Any) -> Any:
    """Return the Gymnasium space that holds the same values as a dm_env spec."""
    if isinstance(spec, Mapping):
        return spaces.Dict([(name, _space_of(part)) for name, part in spec.items()])
    if derives_from(spec, "dm_env", "DiscreteArray"):
        return spaces.Discrete(spec.num_values)
    if not derives_from(spec, "dm_env", "Array"):
        raise PolicyEvalError(
            f"the action spec is a {type(spec).__name__}. Wrap the environment so that it takes an array or a dict."
        )
    if not derives_from(spec, "dm_env", "BoundedArray"):
        return spaces.Box(-np.inf, np.inf, spec.shape, spec.dtype)
    low = np.broadcast_to(spec.minimum, spec.shape).copy()
    high = np.broadcast_to(spec.maximum, spec.shape).copy()
    return spaces.Box(low, high, dtype=spec.dtype)
