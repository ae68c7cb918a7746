"""Simulates batches of a GymTask."""

import dataclasses
import inspect
import numbers
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from typing import Any

import numpy as np

from pytest_policyeval.arrays.action_spaces import ActionSpace, disturbance_space
from pytest_policyeval.arrays.seeding import seed_globals
from pytest_policyeval.arrays.trees import Array, Mask, Tree, map_leaves, stack, take
from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.base.validation import MAX_STEPS, MAX_STEPS_WITHOUT_LIMIT
from pytest_policyeval.schema.diagnostics import Quantity
from pytest_policyeval.schema.setup import Notice, TaskSetup
from pytest_policyeval.tasks.env_common.observation_types import ObservationTypes
from pytest_policyeval.tasks.env_common.spaces import action_space
from pytest_policyeval.tasks.env_common.wrapper_probe import probe_wrappers
from pytest_policyeval.tasks.fingerprint.code import CodeReader
from pytest_policyeval.tasks.mujoco_common.health import model_sha256
from pytest_policyeval.tasks.protocol import Evidence, Step, TaskDefinition
from pytest_policyeval.tasks.trace_budget import TraceBudget

from .episode import GymEpisode, env_arguments, make_env, mujoco_data, own_time_limit, wrappers
from .task import GymOptions

# These environments keep nothing across a reset. Any other is made anew for each batch, because
# what it carried over would depend on which batches its worker happened to run before.
_RESET_COMPLETELY = ("gymnasium.envs.mujoco.", "gymnasium.envs.classic_control.")
_PASSIVE_WRAPPERS = ("TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "Monitor", "RecordEpisodeStatistics")
_BASE_MODULES = ("builtins", "typing", "abc", "gymnasium.core", "gymnasium.utils", "gymnasium.envs.mujoco.mujoco_env")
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
# Measuring the size of the traces would slow every step, so one step stands for this many.
_MEASURE_EVERY = 32


class GymSimulation:
    """A `HostSimulation` that steps one environment for each row, one after another."""

    device: str | None = None
    disturbances: ActionSpace | None
    parts: TaskDefinition

    def __init__(self, options: GymOptions, width: int, split: str | None, *, probe: bool = True) -> None:
        self._split = split
        self._options = options
        self._width = width
        self._envs: list[Any] = []
        self._episodes: dict[int, GymEpisode] = {}
        self._wrapper_notices: list[Notice] = []
        with closing(make_env(env_arguments(options, split))) as env:
            self._inspect(env)
            # The probe comes last, because it changes the environment.
            if probe:
                self._wrapper_notices = self._probe(env)
        if split is not None:
            # A split is meant to differ from training, so stamps are compared with the plain task.
            self.parts = GymSimulation(options, width, None, probe=False).parts

    def _inspect(self, env: Any) -> None:
        """Read the spaces, the limits and the setup from a sample environment."""
        options = self._options
        core = env.unwrapped
        self.actions = action_space(env.action_space)
        self.disturbances = None
        if options.disturb:
            self.disturbances = disturbance_space(self.actions, options.disturbance_size, options.disturbance_bounds)
        self._max_steps = options.max_steps or own_time_limit(env)
        if self._max_steps is not None and self._max_steps > MAX_STEPS:
            raise PolicyEvalError(
                f"its time limit is {self._max_steps:,} steps, and the most is {MAX_STEPS:,}. "
                "Give GymTask a lower max_steps."
            )
        self._reusable = _is_reusable(options, env)
        dt = options.dt or getattr(core, "dt", None)
        model = getattr(mujoco_data(core), "model", None)
        self.parts = _definition(options, env, self._max_steps, model)
        self.setup = TaskSetup(
            source=_source(options, core),
            engine="gymnasium",
            dt=float(dt) if isinstance(dt, numbers.Real) else None,
            max_steps=self._max_steps,
            model_sha256=None if model is None else model_sha256(model),
            has_stages="stages" in options.flag_callbacks,
            has_margins=options.margins is not None,
        )
        self._observation_space = env.observation_space

    def _probe(self, env: Any) -> list[Notice]:
        def reset() -> None:
            if self._options.reset is not None:
                self._options.reset(env.unwrapped, 0)
            env.reset(seed=0)

        rng = np.random.default_rng(0)

        def random_action() -> Tree:
            return take(stack([self.actions.sample(rng)]), 0)

        return probe_wrappers([*wrappers(env), env.unwrapped], reset, random_action)

    def reset(self, seeds: Sequence[int], live: Mask) -> Step:
        # An interrupted episode leaves `env.reset` patched, so rebuild the environments.
        interrupted = not all(episode.ended for episode in self._episodes.values())
        if interrupted or not self._reusable:
            self.close()
        self._arguments = env_arguments(self._options, self._split)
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
            self._episodes[row] = GymEpisode(self._options, env, seeds[row], self._max_steps)
            first[row] = _copy_observation(self._episodes[row].observation)
        # Rows that are only padding show the first live row's observation.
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
        is_array = type(action) is np.ndarray
        for row in rows:
            episode = self._episodes[row]
            if disturbance is not None:
                episode.disturb(take(disturbance, row))
            row_action = action[row] if is_array else take(action, row)
            reward, ending_names = episode.step(row_action)
            if type(reward) is np.ndarray:
                reward = reward.item()
            rewards[row] = reward
            self._observations[row] = _copy_observation(episode.observation)
            if ending_names:
                endings[row] = ending_names
            # Checking here is faster, because this environment is still in the processor's cache.
            if problem := episode.problem():
                problems[row] = problem
        if self._steps % _MEASURE_EVERY == 1:
            sizes: Counter[str] = Counter()
            for row in rows:
                sizes.update(self._episodes[row].step_bytes())
            self._budget.spend(sizes, _MEASURE_EVERY)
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

        model, first = next(iter(scenes.values()))
        rows = [first] * self._width
        for row, (_, data) in scenes.items():
            # Episodes with different models have no quantities in common.
            if data.qpos.shape != first.qpos.shape or data.mocap_pos.shape != first.mocap_pos.shape:
                return {}
            rows[row] = data
        return named_state(
            model,
            qpos=np.array([data.qpos for data in rows]),
            qvel=np.array([data.qvel for data in rows]),
            mocap_pos=np.array([data.mocap_pos for data in rows]),
        )

    def scene(self, row: int) -> tuple[Any, Any] | None:
        episode = self._episodes[row]
        episode.update_goal_marker()
        if episode.data is None:
            return None
        return episode.data.model, episode.data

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


def _is_reusable(options: GymOptions, env: Any) -> bool:
    """Return whether the environment is known to keep nothing across a reset."""
    if not isinstance(options.env, str):
        return False
    if not type(env.unwrapped).__module__.startswith(_RESET_COMPLETELY):
        return False
    if env.spec and env.spec.additional_wrappers:
        return False
    # A callback is given the environment, and could leave state on it.
    callbacks = (options.reset, options.signals, options.endings, options.margins, options.disturb)
    return not (any(callbacks) or callable(options.tracked) or options.flag_callbacks)


def _source(options: GymOptions, core: Any) -> str:
    """Return the environment's name and keywords, as reports show them."""
    if isinstance(options.env, str):
        name = options.env
    else:
        name = f"{type(core).__module__}.{type(core).__qualname__}"
    if not options.env_kwargs:
        return name
    keywords = [f"{key}={CodeReader().describe(value)}" for key, value in options.env_kwargs.items()]
    return f"{name}({', '.join(keywords)})"


def _definition(options: GymOptions, env: Any, max_steps: int | None, model: Any) -> TaskDefinition:
    """Read the definition from the built environment, so that it does not matter how that was made."""
    core = env.unwrapped
    active_wrappers = [wrapper for wrapper in wrappers(env) if type(wrapper).__name__ not in _PASSIVE_WRAPPERS]

    code: list[Any] = []
    for layer in (*active_wrappers, core):
        code += [cls for cls in type(layer).__mro__ if not cls.__module__.startswith(_BASE_MODULES)]
    code += filter(None, (options.reset, options.endings, options.margins, options.disturb))

    parameters = {}
    for layer in (core, *active_wrappers):
        for name, value in vars(layer).items():
            if _is_setting(value) and not name.startswith(_NOT_SETTINGS):
                parameters[name] = value
    parameters["max_steps"] = max_steps
    parameters["observations"] = str(env.observation_space)
    parameters["actions"] = str(env.action_space)
    return TaskDefinition(code, parameters, model)


def _is_setting(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_setting, value))
    plain = isinstance(value, numbers.Number | str | np.ndarray)
    return plain or inspect.isfunction(value) or dataclasses.is_dataclass(value)


def _copy_observation(observation: Tree) -> Tree:
    """Return a copy, because environments may write every observation into one shared buffer."""
    if type(observation) is np.ndarray:
        return observation.copy()
    return map_leaves(lambda leaf: leaf if isinstance(leaf, str) else np.array(leaf), observation)
