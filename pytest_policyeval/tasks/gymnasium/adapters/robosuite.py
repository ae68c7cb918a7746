"""Drives robosuite's environments: bare, in its wrappers, in its `GymWrapper`, and as LIBERO holds them."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np

from pytest_policyeval.arrays.random_streams import Stream
from pytest_policyeval.arrays.trees import Tree
from pytest_policyeval.tasks.env_common.classes import derives_from
from pytest_policyeval.tasks.env_common.contract import checked_reset, checked_step
from pytest_policyeval.tasks.objects.graph import reachable

from .base import EnvAdapter, Transition
from .gymnasium_env import gymnasium_wrappers, time_limit_wrappers


def _is_robosuite(value: object) -> bool:
    return derives_from(value, "robosuite", "MujocoEnv")


class RobosuiteAdapter(EnvAdapter):
    """The adapter of a robosuite environment. It adds the task's own success check to `info`, as `is_success`."""

    engine = "robosuite"

    @staticmethod
    def recognises(env: object) -> bool:
        return _is_robosuite(env) or derives_from(env, "robosuite", "Wrapper")

    @staticmethod
    def _unwrap(env: Any) -> Any:
        return getattr(env, "unwrapped", env)

    @property
    def _robosuite(self) -> Any:
        """The instance of robosuite's `MujocoEnv`."""
        return self.core

    def action_space(self) -> Any:
        low, high = self.env.action_spec
        return gymnasium.spaces.Box(low, high, dtype=np.float64)

    def prepare_for_inspection(self) -> None:
        # The constructor draws the objects' sizes, and a hard reset draws them again.
        self.seed(0)
        self.reset(0)

    def step_seconds(self) -> float:
        return float(self._robosuite.control_timestep)

    def time_limit(self) -> int:
        return int(self._robosuite.horizon)

    def reached_time_limit(self, at_least: int) -> bool:
        return bool(self._robosuite.timestep >= self._robosuite.horizon >= at_least)

    def seed(self, seed: int) -> None:
        # Before version 1.5.2, robosuite draws from numpy's global generator, which is seeded already.
        own = getattr(self._robosuite, "rng", None)
        if not isinstance(own, np.random.Generator):
            return
        # Samplers and objects hold the same generator, so it must be changed in place.
        _reseed(own, seed)
        # A sampler that was made without rng= has an unseeded generator of its own.
        samplers = getattr(self._robosuite, "placement_initializer", None)
        others = [each for each in reachable(samplers) if isinstance(each, np.random.Generator) and each is not own]
        for index, generator in enumerate(others, 1):
            _reseed(generator, [Stream.ROBOSUITE_SAMPLERS.integer(seed), index])

    def reset(self, seed: int) -> tuple[Tree, Mapping[str, Any]]:
        self._use_own_opengl_context()
        return self.env.reset(), {}

    def step(self, action: Tree) -> Transition:
        self._use_own_opengl_context()
        observation, reward, done, info = self.env.step(action)
        return self._transition(observation, reward, done, info)

    def _transition(self, observation: Tree, reward: Any, done: bool, info: Mapping[str, Any]) -> Transition:
        # robosuite has one flag for both, and most of its tasks raise it only at the horizon.
        timed_out = bool(self._robosuite.done) and self.reached_time_limit(0)
        info = {"is_success": bool(self._robosuite._check_success()), **info}
        return Transition(observation, reward, bool(done) and not timed_out, timed_out, info)

    def _use_own_opengl_context(self) -> None:
        """Make this environment's context current.

        robosuite renders in whichever context was made last, and so would draw with another
        environment's meshes and textures, or free them.
        """
        renderer = getattr(self._robosuite.sim, "_render_context_offscreen", None)
        if renderer is not None:
            renderer.gl_ctx.make_current()

    def close(self) -> None:
        self._use_own_opengl_context()
        self.env.close()


class RobosuiteGymAdapter(RobosuiteAdapter):
    """robosuite's `GymWrapper` seeds only numpy's global generator, and calls its time limit `terminated`."""

    engine = "gymnasium"

    @staticmethod
    def recognises(env: object) -> bool:
        return isinstance(env, gymnasium.Env) and _is_robosuite(env.unwrapped)

    def action_space(self) -> Any:
        return self.env.action_space

    def observation_space(self) -> Any:
        return self.env.observation_space

    def wrappers(self) -> list[Any]:
        return gymnasium_wrappers(self.env)

    def time_limit(self) -> int:
        limits = [wrapper._max_episode_steps for wrapper in time_limit_wrappers(self.env)]
        return int(min(limits, default=self._robosuite.horizon))

    def reset(self, seed: int) -> tuple[Tree, Mapping[str, Any]]:
        self._use_own_opengl_context()
        observation, info = checked_reset(self.env, seed)
        return observation, info

    def step(self, action: Tree) -> Transition:
        self._use_own_opengl_context()
        observation, reward, done, truncated, info = checked_step(self.env, action)
        transition = self._transition(observation, reward, done, info)
        return transition._replace(truncated=transition.truncated or truncated)


class LiberoAdapter(RobosuiteAdapter):
    """LIBERO holds a robosuite environment in a class of its own, and raises `done` on success.

    The task's instruction is added to each observation, as `task`.
    """

    @staticmethod
    def recognises(env: object) -> bool:
        return derives_from(env, "libero", "ControlEnv")

    @staticmethod
    def _unwrap(env: Any) -> Any:
        # This is the object that has set_init_state.
        return env

    @property
    def _robosuite(self) -> Any:
        return self.core.env

    def action_space(self) -> Any:
        low, high = self._robosuite.action_spec
        return gymnasium.spaces.Box(low, high, dtype=np.float64)

    def reset(self, seed: int) -> tuple[Tree, Mapping[str, Any]]:
        observation, info = super().reset(seed)
        return self._with_instruction(observation), info

    def _transition(self, observation: Tree, reward: Any, done: bool, info: Mapping[str, Any]) -> Transition:
        info = {"is_success": bool(done), **info}
        return Transition(self._with_instruction(observation), reward, bool(done), bool(self._robosuite.done), info)

    def _with_instruction(self, observation: Tree) -> Tree:
        return {**observation, "task": self.core.language_instruction}


def _reseed(generator: np.random.Generator, seed: int | list[int]) -> None:
    """Put a generator in the state of a new one with this seed."""
    bits = generator.bit_generator
    bits.state = type(bits)(seed).state
