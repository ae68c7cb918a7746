"""Runs an environment of MuJoCo Playground or Brax, bare or wrapped for training."""

from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any

import numpy as np

from pytest_policyeval.arrays.action_spaces import ActionSpace, Continuous
from pytest_policyeval.arrays.trees import Tree, map_leaves, row_bytes
from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.schema.setup import Notice
from pytest_policyeval.tasks.env_common.classes import derives_from
from pytest_policyeval.tasks.vector.adapter import VectorAdapter, VectorStep
from pytest_policyeval.tasks.vector.task import TensorOptions

from . import physics
from .compiled import CompiledEnv
from .wrappers import single_env

# The prefix of the metrics that say why an episode terminated.
_TERMINATION = "termination/"


class PlaygroundAdapter(VectorAdapter):
    """Adapts `reset(key) -> state` and `step(state, action) -> state`. Rows that have ended are never reset."""

    def __init__(self, env: Any, width: int, options: TensorOptions) -> None:
        super().__init__(env, width, options)
        if options.disturb:
            raise PolicyEvalError(
                "an environment of MuJoCo Playground or Brax holds no state, so disturb could change nothing. "
                "Leave out TensorTask's disturb."
            )
        single = single_env(env)
        if options.max_steps is not None:
            single = single._replace(episode_length=options.max_steps * single.action_repeat)
        if not single.episode_length:
            raise PolicyEvalError(
                f"{type(self.core).__name__} has no config with an episode_length, so its episodes may never end. "
                "Give TensorTask a max_steps."
            )
        self._single = single
        self._compiled = CompiledEnv(single)

    @staticmethod
    def recognises(env: Any) -> bool:
        return derives_from(env, "mujoco_playground", "MjxEnv", "RSLRLBraxWrapper") or derives_from(env, "brax", "Env")

    def share_compiled(self, compiled: Any) -> Any:
        if isinstance(compiled, CompiledEnv) and compiled.equals(self._compiled):
            self._compiled = compiled
        return self._compiled

    def action_space(self) -> ActionSpace:
        # The libraries declare no bounds, and Brax's trainers do not clip.
        limit = np.full(self._single.env.action_size, np.inf, np.float32)
        return Continuous(-limit, limit)

    def dt(self) -> float | None:
        dt = getattr(self._single.env, "dt", None)
        if dt is None:
            return None
        # Brax's is a float32, whose shortest text is the number that the model gave.
        return float(str(np.asarray(dt))) * self._single.action_repeat

    def reset(self, seeds: Sequence[int]) -> Tree:
        jax = import_module("jax")
        keys = jax.vmap(jax.random.PRNGKey)(np.array(seeds, np.uint32))
        self._state = self._compiled.reset(keys)
        self._running = np.ones(self.width, bool)
        physics.refuse_overflow(self._state, self._running)
        self.has_observation_groups = isinstance(self._state.obs, Mapping)
        self.ending_names = tuple(_terminations(self._state.metrics))
        return self.copy_observation(_on_host(self._state.obs))

    def start_states(self) -> list[bytes]:
        coordinates = physics.coordinates(self._state)
        return [row_bytes(coordinates, row) for row in range(self.width)]

    def step(self, action: Tree) -> VectorStep:
        state = self._compiled.step(self._state, import_module("jax.numpy").asarray(action, float))
        self._state = state
        truncated = self.flags(state.info["truncation"])
        terminated = self.flags(state.done) & ~truncated
        problems = physics.problems(state)
        for rows in problems.values():
            self._running &= ~rows
        physics.refuse_overflow(state, self._running)
        self._running &= ~(terminated | truncated)
        metrics = _on_host(state.metrics)
        return VectorStep(
            observation=self.copy_observation(_on_host(state.obs)),
            reward=self.column(state.reward, "reward"),
            terminated=terminated,
            truncated=truncated,
            unseen=np.zeros(self.width, bool),
            info=metrics,
            endings={name: self.flags(values) & terminated for name, values in _terminations(metrics).items()},
            problems=problems,
            measured=_on_host(self.measure(state)),
        )

    def notices(self, random_action: Callable[[], Tree]) -> list[Notice]:
        if physics.coordinates(self._state):
            return []
        text = "The environment's state has no joint positions or velocities, so diverged physics is not looked for."
        return [Notice("state not checked", text)]


def _terminations(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Return the metrics that name an ending, without their prefix."""
    return {
        name.removeprefix(_TERMINATION): values for name, values in metrics.items() if name.startswith(_TERMINATION)
    }


def _on_host(tree: Tree) -> Any:
    return map_leaves(np.asarray, tree)
