"""Drives a `gymnasium.Env`."""

import copy
import numbers
from collections import deque
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np

from pytest_policyeval.arrays.trees import Tree
from pytest_policyeval.tasks.env_common.classes import derives_from
from pytest_policyeval.tasks.env_common.contract import checked_reset, checked_step

from .base import EnvAdapter


def gymnasium_wrappers(env: Any) -> list[Any]:
    """Return the environment's Gymnasium wrappers, the outermost first."""
    found = []
    while isinstance(env, gymnasium.Wrapper):
        found.append(env)
        env = env.env
    return found


def time_limit_wrappers(env: Any) -> list[Any]:
    """Return the environment's `TimeLimit` wrappers."""
    return [wrapper for wrapper in gymnasium_wrappers(env) if isinstance(wrapper, gymnasium.wrappers.TimeLimit)]


class GymnasiumAdapter(EnvAdapter):
    """The adapter of any Gymnasium environment that needs none of its own."""

    engine = "gymnasium"

    @staticmethod
    def recognises(env: object) -> bool:
        return isinstance(env, gymnasium.Env)

    @staticmethod
    def _unwrap(env: Any) -> Any:
        return env.unwrapped

    def action_space(self) -> Any:
        return self.env.action_space

    def observation_space(self) -> Any:
        return self.env.observation_space

    def wrappers(self) -> list[Any]:
        return gymnasium_wrappers(self.env)

    def step_seconds(self) -> float | None:
        dt = getattr(self.core, "dt", None)
        if not isinstance(dt, numbers.Real):
            return None
        return float(dt)

    def time_limit(self) -> int | None:
        return min((limit._max_episode_steps for limit in time_limit_wrappers(self.env)), default=None)

    def reached_time_limit(self, at_least: int) -> bool:
        for limit in time_limit_wrappers(self.env):
            elapsed = limit._elapsed_steps or 0
            if elapsed >= limit._max_episode_steps >= at_least:
                return True
        return False

    def reset(self, seed: int) -> tuple[Tree, Mapping[str, Any]]:
        observation, info = checked_reset(self.env, seed)
        return observation, info

    def step(self, action: Tree) -> tuple[Any, ...]:
        result: tuple[Any, ...] = checked_step(self.env, action)
        return result

    def observe_again(self, data: Any) -> Tree | None:
        super().observe_again(data)
        # Gymnasium's MuJoCo environments have this method, and so do most that are modelled on them.
        if not hasattr(self.core, "_get_obs"):
            return None
        # It may draw noise or add to a history, so a stand-in is asked.
        stand_in: Any = object.__new__(type(self.core))
        for name, value in vars(self.core).items():
            if isinstance(value, np.random.Generator | np.random.RandomState):
                value = copy.deepcopy(value)
            elif isinstance(value, list | deque):
                value = copy.copy(value)
            vars(stand_in)[name] = value
        try:
            return stand_in._get_obs()
        except TypeError:
            # This one takes arguments.
            return None

    def observation_in(self, reset_result: Any) -> Tree:
        return reset_result[0]

    def with_observation(self, reset_result: Any, observation: Tree) -> Any:
        return observation, reset_result[1]


class AlohaAdapter(GymnasiumAdapter):
    """gym-aloha declares actions within 1, but they are joint angles, and its arms start at 1.16 rad."""

    ignores_bounds = True

    @staticmethod
    def recognises(env: object) -> bool:
        return isinstance(env, gymnasium.Env) and derives_from(env.unwrapped, "gym_aloha", "AlohaEnv")

    def step_seconds(self) -> float:
        return float(self.core._env.control_timestep())

    def close(self) -> None:
        super().close()
        # Its own close() does nothing, and dm_control can hang if the garbage collector frees a renderer.
        self.core._env.physics.free()


class PushTAdapter(GymnasiumAdapter):
    """The `dt` of gym-pusht is that of its physics, of which one step takes ten."""

    @staticmethod
    def recognises(env: object) -> bool:
        return isinstance(env, gymnasium.Env) and derives_from(env.unwrapped, "gym_pusht", "PushTEnv")

    def step_seconds(self) -> float:
        return 1 / float(self.core.control_hz)
