"""Runs one environment through one episode, and keeps what rules read."""

import copy
import sys
from collections.abc import Mapping
from contextlib import ExitStack, nullcontext
from typing import Any

import numpy as np

from pytest_policyeval.arrays.partial_trace import partial_trace
from pytest_policyeval.arrays.trees import Array, Tree
from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.metrics.trajectory import Trajectory
from pytest_policyeval.schema.episode_result import CUT_SHORT, TERMINATED, TIME_LIMIT
from pytest_policyeval.tasks.env_common.classes import derives_from
from pytest_policyeval.tasks.margins import NOT_FINITE
from pytest_policyeval.tasks.mujoco_common.health import warning_text
from pytest_policyeval.tasks.objects.copies import copy_data
from pytest_policyeval.tasks.protocol import Evidence, check_ending_name, named_values

from .adapters.base import EnvAdapter
from .environments import ignores_model
from .mujoco_state import mujoco_data, other_mujoco_data
from .start import EpisodeId, EpisodeStart
from .task import GymOptions
from .trajectory import GymTrajectoryRecorder

_NUMBER = (int, float, np.number, np.bool_)
# Most environments' info holds only these.
_PLAIN_NUMBERS = frozenset((bool, int, float, np.bool_, np.int64, np.float32, np.float64))


def _numbers_in(info: Mapping[str, Any]) -> dict[str, Any]:
    numbers = {}
    for key, value in info.items():
        if isinstance(value, _NUMBER):
            numbers[key] = value
        elif type(value) is np.ndarray and value.ndim == 0:
            numbers[key] = value.item()
    return numbers


def _add_signals(signals: dict[str, Any], returned: object) -> None:
    for name, value in named_values(returned, "signals").items():
        # None means that this step lacks the signal, as it does from info.get(name).
        if value is None:
            signals.pop(name, None)
        else:
            signals[name] = np.array(value)


class GymEpisode:
    """One episode of one environment. Making it resets the environment."""

    def __init__(self, options: GymOptions, env: EnvAdapter, episode: EpisodeId, max_steps: int | None) -> None:
        self._options = options
        self._env = env
        self._core = env.core
        self._max_steps = max_steps
        # The signals of each step.
        self._history: list[dict[str, Any]] = []
        # The keys are an ordered set.
        self._ending_names = {TERMINATED: None}
        self._info: Mapping[str, Any] = {}
        self.ended = False
        #: Whether its environment has been handed to a later episode.
        self.is_replaced = False
        #: Whether the environment was seen to step `data`. It is known once the episode has ended.
        self.has_checked_state = False
        self.start = EpisodeStart(options, env, episode)
        observation, info = self.start.reset()
        self.observation: Tree = observation
        self.data = mujoco_data(self._core)
        self._warnings: Array = np.zeros(0)
        if self.data is not None:
            self._warnings = self.data.warning.number
        # The warning counters of any other simulation in the environment, with their values at the start.
        self._other_warnings: list[tuple[Array, Array]] = []
        if self.data is not None and not type(self._core).__module__.startswith("gymnasium.envs.mujoco."):
            counters = [other.warning.number for other in other_mujoco_data(self._core, self.data)]
            self._other_warnings = [(counts, counts.copy()) for counts in counters]
        self._first_state = self.state()
        self._no_warnings = bytes(self._warnings.nbytes)
        # Where no code could tell, the conditions stay in the model from step to step, which is faster.
        self._until_end = ExitStack()
        if self.start.conditioned is not None and ignores_model(options, env):
            self.start.conditioned.change_model()
            self._until_end.callback(self.start.conditioned.restore_model)
        self._recorder = None
        if options.tracked is not None or options.margins is not None or options.flag_callbacks:
            self._recorder = GymTrajectoryRecorder(options, self._core, self.data, info)

    def disturb(self, action: Tree) -> None:
        """Apply an adversary's action."""
        assert self._options.disturb is not None
        self._options.disturb(self._core, action)

    def problem(self) -> str | None:
        """Return a description of the simulation's problem, if it has one."""
        if self._warnings.tobytes() != self._no_warnings:
            return warning_text(self._warnings)
        for counts, at_start in self._other_warnings:
            if (counts > at_start).any():
                return warning_text(counts > at_start)
        if self._recorder is not None and self._recorder.broken_margin:
            return NOT_FINITE
        return None

    def step(self, action: Tree) -> tuple[Any, tuple[str, ...]]:
        """Take one step, within the batch's `ConditionedCalls`. Return the reward, and any endings that hold."""
        conditioned = self.start.conditioned
        if conditioned is None or conditioned.is_idle(len(self._history)):
            return self._step(action)
        conditioned.begin_step(len(self._history))
        reward, endings = self._step(action)
        conditioned.refuse_unseen_step()
        # A wrapper that repeats actions may stop early in the last step.
        if conditioned.is_pushed and not endings and not self.problem():
            conditioned.check_step_seconds()
        return reward, endings

    def _step(self, action: Tree) -> tuple[Any, tuple[str, ...]]:
        try:
            self.observation, reward, terminated, truncated, info = self._env.step(action)
        except RuntimeError as error:
            # dm_control raises where MuJoCo warns. That is this episode's problem, and not the end of the run.
            if not (derives_from(error, "dm_control", "PhysicsError") and self.problem()):
                raise
            self._history.append({})
            return 0.0, ()
        if self.start.tried_to_reset:
            info = info.get("final_info", info)
        self._info = info
        if _PLAIN_NUMBERS.issuperset(map(type, info.values())):
            signals = {**info}
        else:
            signals = _numbers_in(info)
        if self._options.signals is not None:
            _add_signals(signals, self._options.signals(self._core, info))
        self._history.append(signals)
        if self._recorder is not None:
            self._recorder.read(info)
        endings: tuple[str, ...] = ()
        if self._options.endings is not None:
            endings = self._named_endings(info)
        if terminated:
            endings += (TERMINATED,)
        if len(self._history) == self._max_steps:
            endings += (TIME_LIMIT,)
        elif truncated:
            endings += (self._truncation_name(),)
        if self.start.tried_to_reset and not endings:
            raise PolicyEvalError(
                "the environment called its own reset() in the middle of an episode. "
                "Let it return terminated or truncated instead."
            )
        return reward, endings

    def _truncation_name(self) -> str:
        """Return the name of the ending for a truncation before `max_steps`."""
        if self._max_steps is None:
            return TIME_LIMIT
        # A wrapper that repeats actions reaches the environment's own limit in fewer of our steps.
        if self._env.reached_time_limit(at_least=self._options.max_steps or 0):
            return TIME_LIMIT
        return CUT_SHORT

    def _named_endings(self, info: Mapping[str, Any]) -> tuple[str, ...]:
        assert self._options.endings is not None
        values = named_values(self._options.endings(self._core, info), "endings")
        for name, value in values.items():
            if name not in self._ending_names:
                check_ending_name(name)
                self._ending_names[name] = None
            if np.shape(value) != () or value not in (0, 1):
                raise PolicyEvalError(f"endings()[{name!r}] must be True or False, not {value!r}. Write a comparison.")
        return tuple(name for name, value in values.items() if value)

    def step_bytes(self) -> dict[str, int]:
        """Return the bytes that each series keeps of the last step, with Python's own overhead."""
        numbers = self._history[-1]
        sizes = {name: sys.getsizeof(value) for name, value in {"info": numbers, **numbers}.items()}
        if self._recorder is None:
            return sizes
        return self._recorder.step_bytes() | sizes

    def state(self) -> bytes:
        """Return the MuJoCo state for hashing, or nothing if the environment has none."""
        if self.data is None:
            return b""
        fields = (self.data.qpos, self.data.qvel, self.data.mocap_pos)
        return b"".join(field.tobytes() for field in fields)

    def end(self) -> None:
        """Keep the last info, and give the environment its `reset` back."""
        # Environments may share one dict, or arrays in it, and the others are still running.
        self._info = copy_data(dict(self._info))
        self.ended = True
        if self.data is not None:
            # An environment may hold a model only for its kinematics, and simulate with something else.
            self.has_checked_state = not self._history or self.data.time > 0 or self.state() != self._first_state
        self._until_end.close()
        self.start.release()

    def update_goal_marker(self) -> None:
        """Move the goal marker of a Gymnasium-Robotics environment, which does so only when it renders.

        This changes the environment, so it waits until the episode is over.
        """
        if self.ended and hasattr(self._core, "_render_callback"):
            self._core._render_callback()

    def evidence(self) -> Evidence:
        """Return the record of the episode that rules read."""
        trajectory = Trajectory()
        if self._recorder is not None:
            trajectory = self._recorder.trajectory()
        return Evidence(
            ending_names=self._ending_names,
            signals=lambda: {name: None for numbers in self._history for name in numbers},
            trace=self._trace,
            at_end=lambda: self._history[-1],
            info=self._info,
            mj_data=None if self.data is None else self._ended_data,
            trajectory=trajectory,
        )

    def _trace(self, name: str) -> Array:
        present = [numbers[name] for numbers in self._history if name in numbers]
        if not present:
            raise KeyError(name)
        if len(present) == len(self._history):
            return np.array(present)
        gap = np.full(np.shape(present[0]), np.nan)
        values = np.array([numbers.get(name, gap) for numbers in self._history], float)
        return partial_trace(name, values, np.array([name in numbers for numbers in self._history]))

    def _ended_data(self) -> Any:
        import mujoco

        if self.is_replaced:
            raise PolicyEvalError(
                "this episode's environment has run another since, so its mj_data is gone. "
                "Read episode.mj_data in the rule, and keep that."
            )
        # A deep copy has a model of its own, which a rule can reach as data.model.
        with self.start.conditioned or nullcontext():
            data = copy.deepcopy(self.data)
        # After a step, positions and sensors describe the substep before.
        for compute in (mujoco.mj_forward, mujoco.mj_rnePostConstraint, mujoco.mj_subtreeVel):
            compute(data.model, data)
        return data
