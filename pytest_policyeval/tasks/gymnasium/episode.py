"""One Gymnasium environment, through one episode."""

import copy
import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

import gymnasium
import numpy as np

from pytest_policyeval.arrays.partial_trace import partial_trace
from pytest_policyeval.arrays.seeding import seed_globals
from pytest_policyeval.arrays.trees import Array, Tree
from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.metrics.trajectory import Trajectory
from pytest_policyeval.schema.episode_result import CUT_SHORT, TERMINATED, TIME_LIMIT
from pytest_policyeval.tasks.env_common.arguments import EnvArguments
from pytest_policyeval.tasks.env_common.contract import checked_reset, checked_step
from pytest_policyeval.tasks.margins import NOT_FINITE
from pytest_policyeval.tasks.mujoco_common.health import warning_text
from pytest_policyeval.tasks.objects.copies import copy_data
from pytest_policyeval.tasks.protocol import Evidence, check_ending_name, named_values

from .task import GymTask
from .trajectory import GymTrajectoryRecorder

_NUMBER = (int, float, np.number, np.bool_)
# Most environments' info holds only these.
_PLAIN = frozenset((bool, int, float, np.bool_, np.int64, np.float32, np.float64))


def env_arguments(task: GymTask, split: str | None) -> EnvArguments:
    """Return what makes the task's environments in that split."""
    keywords = {**task._env_kwargs, **({} if split is None else task._splits[split])}
    callbacks = {
        "signals": task._signals,
        "margins": task._margins,
        "endings": task._endings,
        "tracked": task._tracked,
        **task._flags,
    }
    if not isinstance(task._env, str):
        return EnvArguments(task._env, keywords, callbacks)
    if task._max_steps is not None:
        keywords["max_episode_steps"] = task._max_steps
    return EnvArguments(partial(gymnasium.make, task._env, disable_env_checker=True), keywords, callbacks)


def make_env(arguments: EnvArguments) -> Any:
    env = arguments.make()
    if not isinstance(env, gymnasium.Env):
        raise PolicyEvalError(
            f"GymTask's function returned a {type(env).__name__}. It must return a single gymnasium.Env, "
            "not a vector environment or one from the old gym package."
        )
    return env


def wrappers(env: Any) -> list[Any]:
    """The outermost first."""
    return [env, *wrappers(env.env)] if isinstance(env, gymnasium.Wrapper) else []


def own_time_limit(env: Any) -> int | None:
    limits = [each._max_episode_steps for each in wrappers(env) if isinstance(each, gymnasium.wrappers.TimeLimit)]
    return min(limits, default=None)


def mujoco_data(core: Any) -> Any:
    """The environment's `MjData`, under whatever name it keeps it, or None."""
    mujoco = sys.modules.get("mujoco")
    if mujoco is None:
        return None
    candidates = [getattr(core, "data", None), *vars(core).values()]
    return next((value for value in candidates if isinstance(value, mujoco.MjData)), None)


def _numbers_in(info: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: value.item() if type(value) is np.ndarray else value
        for key, value in info.items()
        if isinstance(value, _NUMBER) or (type(value) is np.ndarray and not value.ndim)
    }


class GymEpisode:
    def __init__(self, task: GymTask, env: Any, seed: int, max_steps: int | None) -> None:
        self._task = task
        self._env = env
        self._core = core = env.unwrapped
        self._max_steps = max_steps
        self._history: list[dict[str, Any]] = []
        self._conditions = {TERMINATED: None}
        self._info: Mapping[str, Any] = {}
        self._tried_to_reset = self._ended = False
        if (stale := mujoco_data(core)) is not None:
            stale.warning.number[:] = 0
        seed_globals(seed)
        if task._reset is not None:
            task._reset(core, seed)
        self._own_reset = vars(core).get("reset")
        self._real_reset = core.reset
        core.reset = self._first_reset
        started = checked_reset(env, seed)
        self._started = vars(self).get("_started", started)
        self.observation: Tree = started[0]
        # An environment that resets itself as it ends would hide its last state from the rules.
        core.reset = self._refuse_reset
        self.data = mujoco_data(core)
        self._warnings: Array = np.zeros(0) if self.data is None else self.data.warning.number
        self._no_warnings = bytes(self._warnings.nbytes)
        measured = task._tracked is not None or task._margins is not None or any(task._flags.values())
        self._instruments = GymTrajectoryRecorder(task, core, self.data, started[1]) if measured else None

    def _first_reset(self, *args: Any, **kwargs: Any) -> Any:
        self._started = self._real_reset(*args, **kwargs)
        return self._started

    def _refuse_reset(self, *args: Any, **kwargs: Any) -> Any:
        self._tried_to_reset = True
        return copy.deepcopy(self._started)

    def disturb(self, action: Tree) -> None:
        assert self._task._disturb is not None
        self._task._disturb(self._core, action)

    def problem(self) -> str | None:
        if self._warnings.tobytes() != self._no_warnings:
            return warning_text(self._warnings)
        return NOT_FINITE if self._instruments is not None and self._instruments.broken_margin else None

    def step(self, action: Tree) -> tuple[Any, tuple[str, ...]]:
        """The reward, and the conditions that ended the episode, if any."""
        self.observation, reward, terminated, truncated, info = checked_step(self._env, action)
        if self._tried_to_reset:
            info = info.get("final_info", info)
        self._info = info
        numbers = {**info} if _PLAIN.issuperset(map(type, info.values())) else _numbers_in(info)
        if self._task._signals is not None:
            for name, value in named_values(self._task._signals(self._core, info), "signals").items():
                # As from info.get(name), on a step that lacks it.
                if value is None:
                    numbers.pop(name, None)
                else:
                    numbers[name] = np.array(value)
        self._history.append(numbers)
        if self._instruments is not None:
            self._instruments.read(info)
        held = () if self._task._endings is None else self._named_endings(info)
        if terminated:
            held += (TERMINATED,)
        if len(self._history) == self._max_steps:
            held += (TIME_LIMIT,)
        elif truncated:
            held += (TIME_LIMIT if self._max_steps is None or self._inner_limit_reached() else CUT_SHORT,)
        if self._tried_to_reset and not held:
            raise PolicyEvalError(
                "the environment called its own reset() in the middle of an episode. "
                "Let it return terminated or truncated instead."
            )
        return reward, held

    def _inner_limit_reached(self) -> bool:
        """A wrapper that repeats actions uses up the environment's own limit in fewer steps of ours."""
        limits = [each for each in wrappers(self._env) if isinstance(each, gymnasium.wrappers.TimeLimit)]
        wanted = self._task._max_steps or 0
        return any((each._elapsed_steps or 0) >= each._max_episode_steps >= wanted for each in limits)

    def _named_endings(self, info: Mapping[str, Any]) -> tuple[str, ...]:
        assert self._task._endings is not None
        values = named_values(self._task._endings(self._core, info), "endings")
        for name, value in values.items():
            if name not in self._conditions:
                check_ending_name(name)
                self._conditions[name] = None
            if np.shape(value) != () or value not in (0, 1):
                raise PolicyEvalError(f"endings()[{name!r}] must be True or False, not {value!r}. Write a comparison.")
        return tuple(name for name, value in values.items() if value)

    def step_bytes(self) -> dict[str, int]:
        """By series: what is kept of the last step, with Python's own overhead."""
        numbers = self._history[-1]
        sizes = {name: sys.getsizeof(value) for name, value in {"info": numbers, **numbers}.items()}
        return sizes if self._instruments is None else self._instruments.step_bytes() | sizes

    def state(self) -> bytes:
        data = self.data
        return b"" if data is None else b"".join(part.tobytes() for part in (data.qpos, data.qvel, data.mocap_pos))

    def end(self) -> None:
        # Environments may share one dict, or arrays in it, and the others are still running.
        self._info = copy_data(dict(self._info))
        self._ended = True
        del self._core.reset
        if self._own_reset is not None:
            self._core.reset = self._own_reset

    def dress_scene(self) -> None:
        """Gymnasium-Robotics moves its goal marker only when it renders. That is harmless once the episode is over."""
        if self._ended and hasattr(self._core, "_render_callback"):
            self._core._render_callback()

    def evidence(self) -> Evidence:
        return Evidence(
            conditions=self._conditions,
            signals=lambda: {name: None for numbers in self._history for name in numbers},
            trace=self._trace,
            at_end=lambda: self._history[-1],
            info=self._info,
            mj_data=None if self.data is None else self._ended_data,
            trajectory=Trajectory() if self._instruments is None else self._instruments.trajectory(),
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

        # A deep copy has a model of its own, which a rule can reach as data.model.
        data = copy.deepcopy(self.data)
        # After a step, positions and sensors describe the substep before.
        for compute in (mujoco.mj_forward, mujoco.mj_rnePostConstraint, mujoco.mj_subtreeVel):
            compute(data.model, data)
        return data
