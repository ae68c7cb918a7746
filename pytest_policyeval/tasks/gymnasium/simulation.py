"""A batch of Gymnasium environments."""

import dataclasses
import inspect
import numbers
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from pytest_policyeval.arrays.action_spaces import disturbance_space
from pytest_policyeval.arrays.seeding import seed_globals
from pytest_policyeval.arrays.trees import Array, Mask, Tree, map_leaves, stack, take
from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.base.validation import MAX_STEPS, MAX_STEPS_WITHOUT_LIMIT
from pytest_policyeval.schema.diagnostics import Quantity
from pytest_policyeval.schema.setup import Notice, TaskSetup
from pytest_policyeval.tasks.env_common.spaces import action_space
from pytest_policyeval.tasks.env_common.wrapper_probe import probe_wrappers
from pytest_policyeval.tasks.fingerprint.code import CodeReader
from pytest_policyeval.tasks.mujoco_common.health import model_sha256
from pytest_policyeval.tasks.protocol import Evidence, Step, TaskDefinition
from pytest_policyeval.tasks.trace_budget import TraceBudget

from .episode import GymEpisode, env_arguments, make_env, mujoco_data, own_time_limit, wrappers
from .observation_types import ObservationTypes
from .task import GymTask

# These environments keep nothing across a reset. Any other is made anew for each batch, because what it carried over
# would depend on which batches its worker happened to run before.
_RESET_COMPLETELY = ("gymnasium.envs.mujoco.", "gymnasium.envs.classic_control.")
_PASSIVE_WRAPPERS = ("TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "Monitor", "RecordEpisodeStatistics")
_BASES = ("builtins", "typing", "abc", "gymnasium.core", "gymnasium.utils", "gymnasium.envs.mujoco.mujoco_env")
_NOT_SETTINGS = (
    "spec",
    "_cached_spec",
    "render_",
    "_ezpickle",
    "_np_random",
    "_saved_kwargs",
    "width",
    "height",
    "camera_",
)
# Weighing what each environment keeps would slow every step, so one step stands for this many.
_WEIGH_EVERY = 32


class GymSimulation:
    device: str | None = None

    def __init__(self, task: GymTask, width: int, split: str | None, *, probe: bool = True) -> None:
        self._split = split
        self._task = task
        self._width = width
        self._envs: list[Any] = []
        self._episodes: dict[int, GymEpisode] = {}
        env = make_env(env_arguments(task, split))
        try:
            core = env.unwrapped
            self.actions = action_space(env.action_space)
            self.disturbances = disturbance_space(self.actions, *task._disturbance) if task._disturb else None
            self._max_steps = task._max_steps or own_time_limit(env)
            if (self._max_steps or 0) > MAX_STEPS:
                raise PolicyEvalError(
                    f"its time limit is {self._max_steps:,} steps, and the most is {MAX_STEPS:,}. "
                    "Give GymTask a lower max_steps."
                )
            self._reusable = (
                isinstance(task._env, str)
                and type(core).__module__.startswith(_RESET_COMPLETELY)
                and not (env.spec and env.spec.additional_wrappers)
                and not (
                    task._reset
                    or task._signals
                    or task._endings
                    or task._margins
                    or task._disturb
                    or callable(task._tracked)
                    or any(task._flags.values())
                )
            )
            dt = task._dt or getattr(core, "dt", None)
            data = mujoco_data(core)
            self.parts = _parts(task, env, self._max_steps, None if data is None else data.model)
            self.setup = TaskSetup(
                source=_source(task, core),
                engine="gymnasium",
                dt=float(dt) if isinstance(dt, numbers.Real) else None,
                max_steps=self._max_steps,
                model_sha256=None if data is None else model_sha256(data.model),
                has_stages=task._flags["stages"] is not None,
                has_margins=task._margins is not None,
            )
            self._observation_space = env.observation_space
            # Last, because it changes the environment.
            self._wrapper_notices = self._probe(env) if probe else []
        finally:
            env.close()
        if split is not None:
            # A split is meant to differ from training. What a stamp is compared with is the task without it.
            self.parts = GymSimulation(task, width, None, probe=False).parts

    def _probe(self, env: Any) -> list[Notice]:
        def reset() -> None:
            if self._task._reset is not None:
                self._task._reset(env.unwrapped, 0)
            env.reset(seed=0)

        rng = np.random.default_rng(0)
        return probe_wrappers(
            [*wrappers(env), env.unwrapped], reset, lambda: take(stack([self.actions.sample(rng)]), 0)
        )

    def reset(self, seeds: Sequence[int], live: Mask) -> Step:
        # An episode that was broken off still stands in for its environment's reset.
        if not (self._reusable and all(episode._ended for episode in self._episodes.values())):
            self.close()
        self._arguments = env_arguments(self._task, self._split)
        self._writes_checked = False
        rows = live.nonzero()[0].tolist()
        for row in rows[len(self._envs) :]:
            seed_globals(seeds[row])
            self._envs.append(make_env(self._arguments))
        if len({id(env.unwrapped) for env in self._envs}) < len(self._envs):
            raise PolicyEvalError("GymTask's function returned the same environment twice. It must make a new one.")
        self._steps = 0
        self._budget = TraceBudget(len(rows), self._max_steps)
        self._episodes = {}
        first = {}
        for row, env in zip(rows, self._envs, strict=False):
            self._episodes[row] = GymEpisode(self._task, env, seeds[row], self._max_steps)
            first[row] = _kept(self._episodes[row].observation)
        self._observations = [first.get(row, first[rows[0]]) for row in range(self._width)]
        problems = {row: problem for row in rows if (problem := self._episodes[row].problem())}
        self._types = ObservationTypes(self._observation_space)
        return Step(self._stacked(), np.zeros(self._width), {}, problems)

    def step(self, action: Tree, live: Mask, disturbance: Tree | None) -> Step:
        self._steps += 1
        if self._max_steps is None and self._steps > MAX_STEPS_WITHOUT_LIMIT:
            raise PolicyEvalError(
                f"an episode has not ended after {MAX_STEPS_WITHOUT_LIMIT:,} steps. Give GymTask a max_steps."
            )
        rewards = np.zeros(self._width)
        endings, problems = {}, {}
        rows = live.nonzero()[0].tolist()
        plain = type(action) is np.ndarray
        for row in rows:
            episode = self._episodes[row]
            if disturbance is not None:
                episode.disturb(take(disturbance, row))
            reward, held = episode.step(action[row] if plain else take(action, row))
            rewards[row] = reward.item() if type(reward) is np.ndarray else reward
            self._observations[row] = _kept(episode.observation)
            if held:
                endings[row] = held
            # Now, while this environment is in the processor's cache.
            if problem := episode.problem():
                problems[row] = problem
        if self._steps % _WEIGH_EVERY == 1:
            sizes: Counter[str] = Counter()
            for row in rows:
                sizes.update(self._episodes[row].step_bytes())
            self._budget.spend(sizes, _WEIGH_EVERY)
        return Step(self._stacked(), rewards, endings, problems)

    def _stacked(self) -> Tree:
        observation = stack(self._observations)
        self._types.check(observation)
        return observation

    def state(self, row: int) -> bytes:
        return self._episodes[row].state()

    def running(self) -> AbstractContextManager[None]:
        return nullcontext()

    def starting_conditions(self) -> Mapping[Quantity, Array]:
        scenes = {row: scene for row in self._episodes if (scene := self.scene(row))}
        if not scenes:
            return {}
        from pytest_policyeval.tasks.mujoco_common.poses import named_state

        model, any_data = next(iter(scenes.values()))
        rows = [scenes[row][1] if row in scenes else any_data for row in range(self._width)]
        if any(
            data.qpos.shape != any_data.qpos.shape or data.mocap_pos.shape != any_data.mocap_pos.shape for data in rows
        ):
            return {}
        return named_state(
            model, *(np.array([getattr(data, name) for data in rows]) for name in ("qpos", "qvel", "mocap_pos"))
        )

    def scene(self, row: int) -> tuple[Any, Any] | None:
        data = self._episodes[row].data
        self._episodes[row].dress_scene()
        return None if data is None else (data.model, data)

    def end(self, row: int) -> None:
        self._episodes[row].end()

    def evidence(self, row: int) -> Evidence:
        if not self._writes_checked:
            self._arguments.refuse_lost_writes()
            self._writes_checked = True
        return self._episodes[row].evidence()

    def notices(self) -> list[Notice]:
        return [*self._wrapper_notices, *self._types.notices]

    def close(self) -> None:
        while self._envs:
            self._envs.pop().close()


def _source(task: GymTask, core: Any) -> str:
    name = task._env if isinstance(task._env, str) else f"{type(core).__module__}.{type(core).__qualname__}"
    keywords = ", ".join(f"{key}={CodeReader().describe(value)}" for key, value in task._env_kwargs.items())
    return f"{name}({keywords})" if keywords else name


def _parts(task: GymTask, env: Any, max_steps: int | None, model: Any) -> TaskDefinition:
    """Read off the environment, so that it does not matter by what call it was made."""
    core = env.unwrapped
    layers = [each for each in wrappers(env) if type(each).__name__ not in _PASSIVE_WRAPPERS]
    classes = [cls for each in (*layers, core) for cls in type(each).__mro__ if not cls.__module__.startswith(_BASES)]
    parameters = {
        name: value
        for each in (core, *layers)
        for name, value in vars(each).items()
        if _is_setting(value) and not name.startswith(_NOT_SETTINGS)
    }
    parameters |= {"max_steps": max_steps, "observations": str(env.observation_space), "actions": str(env.action_space)}
    return TaskDefinition(
        [*classes, *filter(None, (task._reset, task._endings, task._margins, task._disturb))], parameters, model
    )


def _is_setting(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_setting, value))
    plain = isinstance(value, numbers.Number | str | np.ndarray)
    return plain or inspect.isfunction(value) or dataclasses.is_dataclass(value)


def _kept(observation: Tree) -> Tree:
    """A copy: environments may write every observation into one shared buffer."""
    if type(observation) is np.ndarray:
        return observation.copy()
    return map_leaves(lambda leaf: leaf if isinstance(leaf, str) else np.array(leaf), observation)
