"""Runs a MujocoTask's methods on an engine, and checks what they return."""

import copy
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import mujoco
import numpy as np

from ..records.errors import PolicyEvalError, choices
from ..records.limits import MAX_STEPS, seconds, whole_number
from ..records.rows import TIME_LIMIT
from ..records.setup import TaskSetup
from ..records.survey import Quantity
from .actions import ActionSpace, Continuous, Undeclared, bounded, disturbance_space
from .cpu_engine import CpuEngine
from .instruments import Instruments
from .mujoco_health import model_sha256
from .mujoco_model import Places, compile_model, keyframe_index, with_contact_sensor
from .mujoco_task import MujocoTask, overrides
from .poses import named_state, tracked_point
from .sim import Sim, Stage
from .simulation import Build, Evidence, Parts, Step, check_ending_name, named_values
from .trees import Array, Mask, Tree, as_batch, map_leaves


class MujocoSimulation:
    device: str | None = None

    def __init__(self, task: MujocoTask, build: Build) -> None:
        self._pristine = task
        self._width = build.width
        self._threads = build.threads
        plain = compile_model(task)
        self._model = plain if task.robot is None else with_contact_sensor(task, plain)
        self._tracked = None if task.tracked is None else tracked_point(plain, task.tracked)
        self._keyframe = keyframe_index(self._model, task.keyframe)
        self._substeps = whole_number(task.substeps, "substeps", 1, MAX_STEPS)
        self._dt = float(self._model.opt.timestep) * self._substeps
        # The slack keeps 0.3 / 0.1 and its like from gaining a step.
        self._max_steps = max(1, math.ceil(seconds(task.time_limit, "time_limit") / self._dt - 1e-6))
        if self._max_steps > MAX_STEPS:
            raise PolicyEvalError(
                f"time_limit makes {self._max_steps:,} steps, and the most is {MAX_STEPS:,}. Lower it."
            )
        self._stage = Stage(self._model, Places(self._model), self._dt, build.split)
        self.actions = _action_space(task, self._model)
        self.disturbances = _disturbance_space(task, self.actions)
        # With the default act, actions are clipped before they become controls.
        self._control_range = _control_range(self._model) if overrides(task, "act") else None
        self.parts = _parts(task, plain)
        self.setup = TaskSetup(
            source=f"{type(task).__module__}.{type(task).__qualname__}",
            engine="mujoco.batch",
            dt=self._dt,
            max_steps=self._max_steps,
            model_sha256=model_sha256(self._model),
            has_stages=overrides(task, "stages"),
            has_margins=overrides(task, "margins"),
        )

    def reset(self, seeds: Sequence[int], live: Mask) -> Step:
        self._task = _fresh(self._pristine)
        self._has_substep = overrides(self._task, "substep")
        self._engine = CpuEngine(self._model, self._width, self._threads, self._keyframe, self._task.robot is not None)
        self._sim = Sim(self._stage, self._engine, seeds)
        self._traces: dict[str, list[Array]] = {}
        self._stacked: dict[str, Array] = {}
        self._conditions: dict[str, None] = {}
        self._steps: dict[int, int] = {}
        self._counted = int(live.sum())
        self._task.reset(self._sim)
        self._engine.refresh()
        observation = self._observe()
        self._instruments = Instruments(self._task, self._sim, self._engine, self._tracked)
        self._check_model()
        self._selected = False
        return Step(observation, np.zeros(self._width), {}, self._engine.problems(live))

    def step(self, action: Tree, live: Mask, disturbance: Tree | None) -> Step:
        task, sim, engine = self._task, self._sim, self._engine
        if not self._selected:
            engine.select(live)
            self._selected = True
        task.act(sim, action)
        if disturbance is not None:
            task.disturb(sim, disturbance)
        if self._has_substep:
            for _ in range(self._substeps):
                task.substep(sim)
                engine.step(1)
        else:
            engine.step(self._substeps)
        clamped: Any = None
        if self._control_range is not None:
            controls = engine.field("ctrl")
            clamped = ((controls < self._control_range[0]) | (controls > self._control_range[1])).any(axis=1)
        vars(sim)["step"] += 1
        endings = self._endings(live)
        reward = self._reward()
        self._record_signals()
        problems = self._instruments.read(live) | engine.problems(live)
        return Step(self._observe(), reward, endings, problems, clamped)

    def state(self, row: int) -> bytes:
        return self._engine.row_bytes(row)

    def starting_conditions(self) -> Mapping[Quantity, Array]:
        state = named_state(self._model, *map(self._engine.field, ("qpos", "qvel", "mocap_pos")))
        return {Quantity(name): values for name, values in self._engine.varied_parameters().items()} | state

    def scene(self, row: int) -> tuple[Any, Any]:
        return self._engine.scene(row)

    def end(self, row: int) -> None:
        self._engine.end(row)
        self._steps[row] = self._sim.step
        self._selected = False
        if len(self._steps) == self._counted:
            self._check_model()

    def evidence(self, row: int) -> Evidence:
        return Evidence(
            conditions=self._conditions,
            signals=self._traces.keys,
            trace=partial(self._trace, row),
            at_end=self._traces.keys,
            info=None,
            mj_data=partial(self._engine.ended_data, row),
            trajectory=self._instruments.trajectory(row, self._steps[row]),
        )

    def close(self) -> None:
        while self._stage.renderers:
            self._stage.renderers.popitem()[1].close()

    def _trace(self, row: int, name: str) -> Array:
        if name not in self._stacked:
            self._stacked[name] = np.array(self._traces[name])
            self._traces[name] = []
        return self._stacked[name][: self._steps[row], row]

    def _endings(self, live: Mask) -> dict[int, tuple[str, ...]]:
        ended: dict[int, tuple[str, ...]] = {}
        for name, value in named_values(self._task.endings(self._sim), "endings").items():
            if name not in self._conditions:
                check_ending_name(name)
                self._conditions[name] = None
            held = np.asarray(value)
            if held.dtype != bool or held.shape != (self._width,):
                raise PolicyEvalError(
                    f"endings()[{name!r}] is {held.dtype} of shape {held.shape}, but must be a boolean for each "
                    f"episode: shape ({self._width},). Compare one column, as in sim.qpos[:, 0] > 1."
                )
            for row in (held & live).nonzero()[0].tolist():
                ended[row] = (*ended.get(row, ()), name)
        if self._sim.step == self._max_steps:
            ended = {row: (*ended.get(row, ()), TIME_LIMIT) for row in np.flatnonzero(live).tolist()}
        return ended

    def _reward(self) -> Array:
        value = self._task.reward(self._sim)
        # A constant is meant for every row. A numpy scalar is more likely a sum over the batch by mistake.
        reward = np.full(self._width, float(value)) if type(value) in (int, float) else np.array(value, np.float64)
        if reward.shape != (self._width,):
            raise PolicyEvalError(
                f"reward() returned shape {reward.shape}, but must give a number for each episode: ({self._width},). "
                "Sums need axis=1."
            )
        return reward

    def _record_signals(self) -> None:
        signals = named_values(self._task.signals(self._sim), "signals")
        if self._sim.step == 1:
            self._traces.update({name: [] for name in signals})
        elif signals.keys() != self._traces.keys():
            raise PolicyEvalError(
                f"signals() returned {choices(signals)} at step {self._sim.step}, but {choices(self._traces)} at "
                "first. Return the same names at every step."
            )
        for name, value in signals.items():
            self._traces[name].append(self._rows(np.array(value), "a signal", name))

    def _observe(self) -> Tree:
        return map_leaves(lambda leaf: self._rows(leaf, "observe()"), as_batch(self._task.observe(self._sim)))

    def _rows(self, array: Array, what: str, name: str | None = None) -> Array:
        if array.shape[:1] != (self._width,):
            raise PolicyEvalError(
                f"{what}{'' if name is None else f', {name!r},'} has shape {array.shape}, but needs a row for each "
                f"episode: ({self._width}, ...). The first axis of sim's fields is the batch; join them with axis=1."
            )
        return array

    def _check_model(self) -> None:
        if self._sim._lent_model and model_sha256(self._model) != self.setup.model_sha256:
            raise PolicyEvalError(
                "the task wrote to sim.model, which the running episodes do not see. "
                'Write the field on sim instead, as in sim.body("pole").mass = 2 or sim.opt.gravity[:, 2] = -3.7.'
            )


def _attributes(task: MujocoTask) -> dict[str, Any]:
    """The values set in the task's classes and on the task itself."""
    inherited = {name: value for cls in reversed(type(task).__mro__) for name, value in vars(cls).items()}
    values = {
        name: value
        for name, value in inherited.items()
        if not name.startswith(("__", "_abc_")) and not hasattr(value, "__get__")
    }
    return values | vars(task)


def _parts(task: MujocoTask, model: Any) -> Parts:
    classes = [cls for cls in type(task).__mro__ if cls not in MujocoTask.__mro__]
    # Leaving out the defaults keeps a new setting of ours from reading as a change to the user's task.
    parameters = {
        name: value
        for name, value in _attributes(task).items()
        if name not in ("model", "name", "labels", "tracked", "robot")
        and not (hasattr(MujocoTask, name) and _is_default(name, value))
    }
    return Parts(classes, parameters, model)


def _is_default(name: str, value: object) -> bool:
    default = getattr(MujocoTask, name)
    return value is default or (isinstance(value, int | float) and value == default)


def _fresh(task: MujocoTask) -> MujocoTask:
    """A copy that shares only the model and what cannot be copied, such as open files."""
    clone = copy.copy(task)
    shared: dict[int, Any] = {id(task): clone}
    for name, value in _attributes(task).items():
        # Values in the class body too, which would otherwise carry one batch's writes into the next.
        if not isinstance(value, mujoco.MjModel | mujoco.MjSpec):
            with suppress(TypeError, copy.Error):
                vars(clone)[name] = copy.deepcopy(value, shared)
    return clone


def _action_space(task: MujocoTask, model: Any) -> ActionSpace:
    own_act = overrides(task, "act")
    if own_act and task.action_size is None and task.action_bounds is None:
        return Undeclared(model.nu)
    size = model.nu if task.action_size is None else whole_number(task.action_size, "action_size", 1, MAX_STEPS)
    if not own_act and size != model.nu:
        raise PolicyEvalError(f"action_size is {size}, but the model has {model.nu} controls. Write an act() for it.")
    if task.action_bounds is None and not own_act:
        return Continuous(*_control_range(model))
    return bounded("action", size, task.action_bounds)


def _disturbance_space(task: MujocoTask, actions: ActionSpace) -> ActionSpace | None:
    if not overrides(task, "disturb"):
        return None
    return disturbance_space(actions, task.disturbance_size, task.disturbance_bounds)


def _control_range(model: Any) -> tuple[Array, Array]:
    clamps = not model.opt.disableflags & int(mujoco.mjtDisableBit.mjDSBL_CLAMPCTRL)
    limited, (low, high) = model.actuator_ctrllimited.astype(bool) & clamps, model.actuator_ctrlrange.T
    return np.where(limited, low, -np.inf), np.where(limited, high, np.inf)
