"""What mjlab's and Isaac Lab's environments share: managers, observation groups and rsl_rl's wrapper.

Both reset an ended row inside `step`, and draw from the global random generators.
"""

import inspect
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

import torch

from pytest_policyeval.arrays.seeding import SavedGlobals
from pytest_policyeval.arrays.trees import Tree, map_leaves
from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.base.validation import MAX_STEPS_WITHOUT_LIMIT
from pytest_policyeval.schema.setup import Notice
from pytest_policyeval.tasks.mujoco_common.health import LARGEST_SOUND_VALUE
from pytest_policyeval.tasks.vector.adapter import VectorAdapter, VectorStep
from pytest_policyeval.tasks.vector.backend import copy_array, where_rows, zeros_like
from pytest_policyeval.tasks.vector.info import InfoReader
from pytest_policyeval.tasks.vector.task import TensorOptions

from .managers import manager_notices, refuse_lasting_terms, termination_terms

# Curricula and events are scheduled by these, and no reset clears them.
_STEP_COUNTERS = ("common_step_counter", "_sim_step_counter")


class _BeforeReset(NamedTuple):
    """What is read inside a step, while ended rows still hold their last state."""

    endings: Mapping[str, torch.Tensor]
    problems: Mapping[str, torch.Tensor]
    measured: Mapping[str, Any]
    # The rows that a time-out term ended before their time, as for leaving the terrain.
    cut_short: torch.Tensor


class LabAdapter(VectorAdapter):
    """Steps the outermost wrapper, so that what it does to actions stays, and reads the rest from the environment."""

    plays_ended_rows = True
    #: The setting of the environment's config that makes it give an ended row's last observation.
    final_observation_setting: ClassVar[str]

    def __init__(self, env: Any, width: int, options: TensorOptions) -> None:
        super().__init__(env, width, options)
        core = self.core
        self.check_width(core.num_envs)
        if options.max_steps is None and core.max_episode_length > MAX_STEPS_WITHOUT_LIMIT:
            raise PolicyEvalError(
                f"the environment's episodes last {core.max_episode_length:,} steps, as in a config for playing. "
                "Give TensorTask a max_steps, or set cfg.episode_length_s."
            )
        if (options.margins or options.signals) and not self.gives_final_observation():
            raise PolicyEvalError(
                "the environment resets an ended row without giving its last observation, which margins and signals "
                f"need. Set {self.final_observation_setting}, or read signals from the state with measure."
            )
        if options.reuse:
            refuse_lasting_terms(core)
        self.ending_names = termination_terms(core)
        self._first_counters = {name: getattr(core, name) for name in _STEP_COUNTERS}

    @abstractmethod
    def gives_final_observation(self) -> bool:
        """Tell whether the config has `final_observation_setting`."""

    def final_observation_fits(self, observation: Tree) -> bool:
        """Tell whether an ended row's last observation is in the form that the wrappers gave this one."""
        return True

    @abstractmethod
    def finish_step(self, observation: Tree) -> Tree:
        """Return the observation with each ended row's last one. It is called only if `gives_final_observation`."""

    @abstractmethod
    def check_physics(self) -> Mapping[str, torch.Tensor]:
        """Return the rows that have each simulation problem. It is called in each step, before any reset."""

    def reset(self, seeds: Sequence[int]) -> Tree:
        core = self.core
        for name, count in self._first_counters.items():
            setattr(core, name, count)
        # This is what reset(seed=...) does, but rsl_rl's wrapper takes no seed.
        core.seed(seeds[0])
        keywords = {}
        if _takes_seed(self.env.reset):
            keywords["seed"] = seeds[0]
        first, _ = self.env.reset(**keywords)
        self._info = InfoReader(self.width)
        # For training, some environments start each row part of the way through its time limit.
        self._was_staggered = bool(core.episode_length_buf.any())
        core.episode_length_buf.zero_()
        self._generators = SavedGlobals()
        self._observation: Tree = self.copy_observation(first)
        self.has_observation_groups = isinstance(self._observation, Mapping)
        return self._observation

    def step(self, action: Tree) -> VectorStep:
        with self._own_generators():
            with self._reading_before_reset() as readings:
                observation, reward, *flags, extras = self.env.step(action)
            if len(readings) != 1:
                raise PolicyEvalError(
                    f"one step of {type(self.env).__name__} computed the rewards {len(readings)} times, so how an "
                    "episode ended cannot be read. Leave out wrappers that repeat an action, and raise cfg.decimation."
                )
            # rsl_rl's wrapper joins the two flags into one.
            if len(flags) == 1:
                flags = [self.core.reset_terminated, self.core.reset_time_outs]
            terminated, truncated = (self._row_flags(values) for values in flags)
            done = terminated | truncated
            reward = copy_array(self.column(reward, "reward"))
            # A reset may write into the arrays of `extras`.
            info, present = map_leaves(copy_array, tuple(self._info.read(extras, done)))
            has_final = self.gives_final_observation() and self.final_observation_fits(_as_dict(observation))
            observation = self.copy_observation(observation)
            if has_final:
                self._observation = self.finish_step(observation)
                unseen = zeros_like(done)
            else:
                self._observation = where_rows(done, self._observation, observation)
                unseen = done
        (reading,) = readings
        return VectorStep(
            observation=self._observation,
            reward=reward,
            terminated=terminated,
            truncated=truncated,
            unseen=unseen,
            info=info,
            present=present,
            cut_short=reading.cut_short,
            endings=reading.endings,
            problems=reading.problems,
            measured=reading.measured,
            all_rows_observation=observation,
        )

    def copy_observation(self, observation: Tree) -> Tree:
        return super().copy_observation(_as_dict(observation))

    def _row_flags(self, values: Any) -> Any:
        # Gymnasium's TimeLimit gives one True for the whole batch.
        if isinstance(values, bool):
            return torch.full((self.width,), values, device=self.core.device)
        return self.flags(values)

    @contextmanager
    def _own_generators(self) -> Iterator[None]:
        """Let the environment go on from its own last draw, so that a policy's draws do not change its noise."""
        outside = SavedGlobals()
        self._generators.restore()
        try:
            yield
        finally:
            self._generators = SavedGlobals()
            outside.restore()

    @contextmanager
    def _reading_before_reset(self) -> Iterator[list[_BeforeReset]]:
        """Read the environment right after it computes its rewards, which it does before pushes and resets."""
        owner, name = self.core, "_get_rewards"
        if hasattr(self.core, "reward_manager") and not hasattr(self.core, name):
            owner, name = self.core.reward_manager, "compute"
        compute_rewards = getattr(owner, name)
        own_attribute = vars(owner).get(name)
        readings = []

        def compute_and_read(*args: Any, **kwargs: Any) -> Any:
            rewards = compute_rewards(*args, **kwargs)
            readings.append(self._read())
            return rewards

        setattr(owner, name, compute_and_read)
        try:
            yield readings
        finally:
            delattr(owner, name)
            if own_attribute is not None:
                setattr(owner, name, own_attribute)

    def _read(self) -> _BeforeReset:
        core = self.core
        endings = {name: core.termination_manager.get_term(name).clone() for name in self.ending_names}
        # Isaac Lab's direct environments often time out one step before max_episode_length.
        is_early = core.episode_length_buf < core.max_episode_length - 1
        cut_short = is_early & core.reset_time_outs.bool()
        return _BeforeReset(endings, self.check_physics(), self.measure(self.env), cut_short)

    def notices(self, random_action: Callable[[], Tree]) -> list[Notice]:
        notices = manager_notices(self.core, self.options.reuse)
        if self._was_staggered:
            text = (
                "The environment's reset gives each row a random episode_length_buf, to spread time-outs in training. "
                "It was set to 0, so that every episode has the whole time limit."
            )
            notices.append(Notice("staggered episodes", text))
        return notices


def _as_dict(observation: Tree) -> Tree:
    # rsl_rl's wrapper gives a TensorDict, which iterates over its rows and not over its keys.
    if hasattr(observation, "to_dict"):
        return observation.to_dict()
    return observation


def _takes_seed(reset: Callable[..., Any]) -> bool:
    parameters = inspect.signature(reset).parameters.values()
    return any(each.name == "seed" or each.kind is each.VAR_KEYWORD for each in parameters)


def diverged_rows(values: torch.Tensor) -> torch.Tensor:
    """Return the rows that hold a huge or non-finite number."""
    # No comparison holds for a NaN.
    is_sound = values.abs() <= LARGEST_SOUND_VALUE
    return ~is_sound.unsqueeze(-1).flatten(1).all(dim=1)
