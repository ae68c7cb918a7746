"""Simulates batches of a GymTask."""

from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from pytest_policyeval.arrays.action_spaces import ActionSpace, disturbance_space
from pytest_policyeval.arrays.trees import Array, Mask, Tree, leaves, map_leaves, stack, take
from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.base.validation import MAX_STEPS, MAX_STEPS_WITHOUT_LIMIT
from pytest_policyeval.schema.conditions.base import Condition
from pytest_policyeval.schema.conditions.built_in import CameraShift, Lighting, Physical
from pytest_policyeval.schema.diagnostics import Quantity
from pytest_policyeval.schema.setup import Notice, TaskSetup
from pytest_policyeval.tasks.env_common.observation_types import ObservationTypes
from pytest_policyeval.tasks.env_common.spaces import action_space
from pytest_policyeval.tasks.env_common.wrapper_probe import probe_wrappers
from pytest_policyeval.tasks.mujoco_common.health import model_sha256
from pytest_policyeval.tasks.mujoco_common.model_fields import world_hash
from pytest_policyeval.tasks.protocol import BatchRows, Evidence, Step, TaskDefinition
from pytest_policyeval.tasks.trace_budget import TraceBudget

from .adapters.base import EnvAdapter
from .definition import definition_of, source_of
from .environments import Environments, EnvMaker, resets_completely
from .episode import GymEpisode
from .mujoco_state import NO_STATE, has_simulator, mujoco_data
from .start import EpisodeId
from .task import GymOptions

if TYPE_CHECKING:
    from .conditions.calls import ConditionedCalls

_STALE_OBSERVATION = Notice(
    "stale observation",
    "set_start moved the simulation, but returned the same observation as the reset before it. The policy's first "
    "action may be for another state. Compute the observation again once the state is set.",
)
_UNCONDITIONED_PICTURE = Notice(
    "first picture without conditions",
    "The environment renders in its own reset, and the conditions come after that, so each episode's first picture "
    "has no camera shift or lighting. Give it a _get_obs() that returns its observation, or render in a wrapper.",
)
# Measuring the size of the traces would slow every step, so one step stands for this many.
_MEASURE_EVERY = 32


class GymSimulation:
    """A `HostSimulation` that steps one environment for each row, one after another."""

    device: str | None = None
    disturbances: ActionSpace | None
    parts: TaskDefinition

    def __init__(self, options: GymOptions, width: int, split: str | None, *, probe: bool = True) -> None:
        self._options = options
        self._width = width
        self._envs = Environments(options, split)
        self._episodes: dict[int, GymEpisode] = {}
        self._wrapper_notices: list[Notice] = []
        with ExitStack() as cleanup:
            env = cleanup.enter_context(closing(EnvMaker(options, split).make(0)))
            self._inspect(env)
            # The probe comes last, because it changes the environment.
            if probe:
                self._wrapper_notices = self._probe(env)
            if probe and options.lifecycle.reuse:
                self._envs.adopt(env)
                cleanup.pop_all()
        if split is not None:
            # A split is meant to differ from training, so stamps are compared with the plain task.
            self.parts = self._plain_definition()
        self.parts = replace(self.parts, build_again=self._plain_definition)

    def _plain_definition(self) -> TaskDefinition:
        return GymSimulation(self._options, self._width, None, probe=False).parts

    def _inspect(self, env: EnvAdapter) -> None:
        """Read the spaces, the limits and the setup from a sample environment."""
        options = self._options
        env.prepare_for_inspection()
        self.actions = action_space(env.action_space())
        self.disturbances = None
        if options.disturb:
            self.disturbances = disturbance_space(self.actions, options.disturbance_size, options.disturbance_bounds)
        self._max_steps = options.max_steps or env.time_limit()
        if self._max_steps is not None and self._max_steps > MAX_STEPS:
            raise PolicyEvalError(
                f"its time limit is {self._max_steps:,} steps, and the most is {MAX_STEPS:,}. "
                "Give GymTask a lower max_steps."
            )
        self._has_fixed_model = resets_completely(options, env)
        self._envs.are_kept |= self._has_fixed_model
        model = getattr(mujoco_data(env.core), "model", None)
        self._sample_model = model
        self._has_simulator = model is not None or has_simulator(env.core)
        self.parts = definition_of(options, env, self._max_steps, model)
        self.setup = TaskSetup(
            source=source_of(options, env.task_object()),
            engine=env.engine,
            dt=options.dt or env.step_seconds(),
            max_steps=self._max_steps,
            model_sha256=None if model is None else model_sha256(model),
            has_stages="stages" in options.flag_callbacks,
            has_margins=options.margins is not None,
            bank=options.lifecycle.bank,
            ignores_bounds=env.ignores_bounds,
            reuses_envs=options.lifecycle.reuse,
        )
        self._observation_space = env.observation_space()

    def refuse_inapplicable(self, conditions: Mapping[str, Condition]) -> None:
        """Raise for a physical condition that the environment cannot have."""
        physical = [name for name, condition in conditions.items() if isinstance(condition, Physical)]
        if not physical:
            return
        if self._sample_model is None:
            raise PolicyEvalError(
                f"the condition {physical[0]!r} changes a MuJoCo model, and none was found in the environment. "
                "Declare a vary.Real, and apply it in GymTask's configure."
            )
        from pytest_policyeval.tasks.conditions.physical.planar import planar_axes
        from pytest_policyeval.tasks.conditions.physical.refusals import refuse_inapplicable

        refuse_inapplicable(conditions, self._sample_model, self.setup)
        self.setup = replace(self.setup, push_axes=planar_axes(conditions, self._sample_model))

    def _probe(self, env: EnvAdapter) -> list[Notice]:
        def reset() -> None:
            env.seed(0)
            if self._options.reset is not None:
                self._options.reset(env.core, 0)
            env.reset(0)

        rng = np.random.default_rng(0)

        def random_action() -> Tree:
            return take(stack([self.actions.sample(rng)]), 0)

        wrappers = env.wrappers()
        if not wrappers:
            return []
        return probe_wrappers([*wrappers, wrappers[-1].env], reset, random_action)

    def reset(self, episodes: BatchRows, live: Mask) -> Step:
        # An interrupted episode leaves `env.reset` patched, so rebuild the environments.
        if not all(episode.ended for episode in self._episodes.values()):
            self.close()
        for episode in self._episodes.values():
            episode.is_replaced = self._envs.are_kept
        # This frees the last batch's models before the next are made.
        self._episodes = {}
        self._writes_checked = False
        self._changes_pictures = any(episodes.conditions.applied(kind) for kind in (CameraShift, Lighting))
        rows = live.nonzero()[0].tolist()
        envs = self._envs.for_batch([episodes.seeds[row] for row in rows])
        self._steps = 0
        self._budget = TraceBudget(len(rows), self._max_steps)
        first = {}
        for row, env in zip(rows, envs, strict=True):
            episode_id = EpisodeId(
                episodes.seeds[row], episodes.numbers[row], episodes.conditions.only(row), self.setup
            )
            try:
                self._episodes[row] = GymEpisode(self._options, env, episode_id, self._max_steps)
            except BaseException:
                self.close()
                raise
            first[row] = _copy_observation(self._episodes[row].observation)
        # Rows that are only padding show the first live row's observation.
        self._observations = [first.get(row, first[rows[0]]) for row in range(self._width)]
        problems = {row: problem for row in rows if (problem := self._episodes[row].problem())}
        self._types = ObservationTypes(self._observation_space)
        self._calls = _conditioned_calls(envs, self._episodes.values())
        return Step(self._stacked(), np.zeros(self._width), {}, problems)

    def step(self, action: Tree, live: Mask, disturbance: Tree | None) -> Step:
        self._steps += 1
        if self._max_steps is None and self._steps > MAX_STEPS_WITHOUT_LIMIT:
            raise PolicyEvalError(
                f"an episode has not ended after {MAX_STEPS_WITHOUT_LIMIT:,} steps. Give GymTask a max_steps."
            )
        if self._calls is None:
            return self._step_rows(action, live, disturbance)
        with self._calls.for_step(self._steps - 1):
            return self._step_rows(action, live, disturbance)

    def _step_rows(self, action: Tree, live: Mask, disturbance: Tree | None) -> Step:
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

    def model_hashes(self) -> Mapping[int, str]:
        if self._has_fixed_model:
            return {}
        return {row: world_hash(each.data) for row, each in self._episodes.items() if each.data is not None}

    def note_newest_action(self, action: Tree) -> None:
        """Do nothing. An environment knows only the actions that it is given."""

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
            self._envs.refuse_lost_writes()
            self._writes_checked = True
        return self._episodes[row].evidence()

    def notices(self) -> list[Notice]:
        found = [*self._wrapper_notices, *self._types.notices]
        episodes = self._episodes.values()
        if self._has_simulator and not any(episode.has_checked_state for episode in episodes):
            found.append(NO_STATE)
        if any(episode.start.has_stale_observation for episode in episodes):
            found.append(_STALE_OBSERVATION)
        if self._changes_pictures and any(_has_picture(each.start.unconditioned_observation) for each in episodes):
            found.append(_UNCONDITIONED_PICTURE)
        return found

    def close(self) -> None:
        self._envs.close()


def _conditioned_calls(envs: Iterable[EnvAdapter], episodes: Iterable[GymEpisode]) -> "ConditionedCalls | None":
    """Return the context in which a batch's environments step under their physical conditions."""
    models = [episode.start.conditioned for episode in episodes if episode.start.conditioned is not None]
    if not models:
        return None
    from .conditions.calls import ConditionedCalls

    return ConditionedCalls([env.core for env in envs], models)


def _has_picture(observation: Tree | None) -> bool:
    return observation is not None and any(np.ndim(leaf) >= 3 for leaf in leaves(observation))


def _copy_observation(observation: Tree) -> Tree:
    """Return a copy, because environments may write every observation into one shared buffer."""
    if type(observation) is np.ndarray:
        return observation.copy()
    return map_leaves(lambda leaf: leaf if isinstance(leaf, str) else np.array(leaf), observation)
