"""Resets an environment for an episode, from its seed and any stored start."""

import copy
from collections.abc import Mapping
from contextlib import ExitStack
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pytest_policyeval.arrays.seeding import seed_globals, seeded_globals
from pytest_policyeval.arrays.trees import Tree, map_leaves, row_bytes, stack
from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.schema.conditions.built_in import Physical
from pytest_policyeval.schema.setup import TaskSetup
from pytest_policyeval.tasks.conditions.batch import BatchConditions
from pytest_policyeval.tasks.objects.copies import copy_data

from .adapters.base import EnvAdapter
from .mujoco_state import mujoco_data
from .task import GymOptions

if TYPE_CHECKING:
    from .conditions.model import ConditionedModel


class EpisodeId(NamedTuple):
    """What chooses an episode's start."""

    seed: int
    number: int
    # As a batch of one row.
    conditions: BatchConditions
    # Pushes are timed by it. It may be None only if the episode has no physical conditions.
    setup: TaskSetup | None = None


class EpisodeStart:
    """Starts one episode, and keeps the environment from starting another until `release` is called.

    The unwrapped environment's `reset` is patched for that time. An environment that reset itself
    as it ended would hide its last state from the rules.
    """

    def __init__(self, options: GymOptions, env: EnvAdapter, episode: EpisodeId) -> None:
        self._options = options
        self._env = env
        self._episode = episode
        self._own_reset = vars(env.core).get("reset")
        self._real_reset = env.core.reset
        self._reset_result: Any = None
        #: Whether the environment has called its own `reset` since the episode started.
        self.tried_to_reset = False
        #: Whether `set_start` moved the MuJoCo state, and still returned the observation from before.
        self.has_stale_observation = False
        #: What applies the physical conditions, if the episode has one that is not nominal.
        self.conditioned: ConditionedModel | None = None
        #: The first observation, if it could not be computed again under the conditions.
        self.unconditioned_observation: Tree | None = None
        self._until_reset_returns = ExitStack()

    def reset(self) -> tuple[Tree, Mapping[str, Any]]:
        """Reset the environment, and return the first observation and the info."""
        core, seed = self._env.core, self._episode.seed
        previous_data = mujoco_data(core)
        if previous_data is not None:
            previous_data.warning.number[:] = 0
        seed_globals(seed)
        # A factory that was given the seed has seeded the generators in its own way.
        if self._options.lifecycle.seed_argument is None:
            self._env.seed(seed)
        if self._options.configure is not None:
            self._options.configure(core, self._episode.conditions.for_task(itemgetter(0)))
        if self._options.reset is not None:
            self._options.reset(core, seed)
        core.reset = self._first_reset
        try:
            with self._until_reset_returns:
                result = self._env.reset(seed)
        finally:
            core.reset = self._refuse_reset
        if self.conditioned is not None:
            self.conditioned.refuse_unseen_step()
        # A wrapper may reset without calling the environment inside it.
        if self._reset_result is None:
            if self._options.lifecycle.bank:
                raise PolicyEvalError(
                    "a wrapper did not call the reset() of the environment inside it, so set_start never ran. "
                    "Leave that wrapper out."
                )
            self._reset_result = result
            self._find_conditions()
            if self.conditioned is not None:
                self.unconditioned_observation = result[0]
        return result

    def release(self) -> None:
        """Give the environment its `reset` back."""
        core = self._env.core
        del core.reset
        if self._own_reset is not None:
            core.reset = self._own_reset

    def _first_reset(self, *args: Any, **kwargs: Any) -> Any:
        # A wrapper may reset more than once.
        self._until_reset_returns.close()
        result = self._real_reset(*args, **kwargs)
        # The start is set in here, so that the wrappers treat its observation as they do any first one.
        if self._options.lifecycle.bank:
            observation = self._set_start(self._env.observation_in(result))
            result = self._env.with_observation(result, observation)
        result = self._apply_conditions(result)
        self._reset_result = result
        return result

    def _find_conditions(self) -> None:
        episode = self._episode
        if not episode.conditions.applied(Physical):
            return
        from .conditions.model import ConditionedModel

        assert episode.setup is not None
        self.conditioned = ConditionedModel(mujoco_data(self._env.core), episode.conditions, episode.setup)

    def _apply_conditions(self, result: Any) -> Any:
        """Bring the conditions into force after the unwrapped `reset`, and return its result under them."""
        self._find_conditions()
        if self.conditioned is None or not self.conditioned.changes_model:
            return result
        from .conditions.calls import ConditionedCalls

        data = self.conditioned.data
        # An environment may write every observation into one buffer.
        first = copy.deepcopy(self._env.observation_in(result))
        plain = self._observe_again(data)
        # The wrappers' resets may render or step.
        self._until_reset_returns.enter_context(ConditionedCalls([self._env.core], [self.conditioned]))
        conditioned = self._observe_again(data)
        if plain is None or _layout(plain) != _layout(first) or _as_bytes(plain) != _as_bytes(first):
            self.unconditioned_observation = first
            return self._env.with_observation(result, first)
        return self._env.with_observation(result, conditioned)

    def _observe_again(self, data: Any) -> Tree | None:
        with seeded_globals(self._episode.seed):
            return copy.deepcopy(self._env.observe_again(data))

    def _refuse_reset(self, *args: Any, **kwargs: Any) -> Any:
        self.tried_to_reset = True
        return copy.deepcopy(self._reset_result)

    def _set_start(self, after_reset: Tree) -> Tree:
        """Put the environment in the episode's stored start, and return its observation."""
        lifecycle, core = self._options.lifecycle, self._env.core
        assert lifecycle.set_start is not None
        start = copy_data(lifecycle.starts[self._episode.number % len(lifecycle.starts)])
        observation_before = _as_bytes(after_reset)
        positions_before = _positions(core)
        # set_start may itself call reset, with options.
        core.reset = self._real_reset
        observation = lifecycle.set_start(core, start)
        core.reset = self._first_reset
        if _layout(observation) != _layout(after_reset):
            raise PolicyEvalError(
                f"set_start must return the first observation alone, shaped as the unwrapped environment's reset gives "
                f"it: {_layout(after_reset)}. It returned {_layout(observation)}."
            )
        has_moved = _positions(core) != positions_before
        self.has_stale_observation = has_moved and _as_bytes(observation) == observation_before
        return observation


def _positions(core: Any) -> bytes:
    data = mujoco_data(core)
    if data is None:
        return b""
    return bytes(data.qpos.tobytes())


def _as_bytes(observation: Tree) -> bytes:
    return row_bytes(stack([observation]), 0)


def _layout(observation: Tree) -> object:
    """Return the observation with a description in place of each array."""

    def describe(leaf: Any) -> str:
        if leaf is None:
            return "None"
        return f"shape {np.shape(leaf)}"

    return map_leaves(describe, observation)
