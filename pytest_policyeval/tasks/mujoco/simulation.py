"""Runs a MujocoTask's methods on an engine, and checks what they return."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np

from pytest_policyeval.arrays.action_spaces import ActionSpace, Continuous, Undeclared, bounded, disturbance_space
from pytest_policyeval.arrays.trees import Array, Tree, map_leaves
from pytest_policyeval.base.errors import PolicyEvalError, choices
from pytest_policyeval.base.validation import MAX_STEPS, seconds, whole_number
from pytest_policyeval.schema.diagnostics import Quantity
from pytest_policyeval.schema.setup import Notice, TaskSetup
from pytest_policyeval.tasks.conditions.physical.planar import planar_axes
from pytest_policyeval.tasks.conditions.physical.refusals import refuse_inapplicable
from pytest_policyeval.tasks.mujoco.model_writes.contacts import ignored_contact_writes
from pytest_policyeval.tasks.mujoco.model_writes.unused import derived_field_writes, unused_field_writes
from pytest_policyeval.tasks.mujoco.model_writes.written import WrittenModel
from pytest_policyeval.tasks.mujoco_common.health import model_sha256
from pytest_policyeval.tasks.mujoco_common.poses import named_state, tracked_point
from pytest_policyeval.tasks.protocol import (
    BatchRows,
    Evidence,
    SimulationOptions,
    TaskDefinition,
    check_ending_name,
    named_values,
)
from pytest_policyeval.tasks.trace_budget import TraceBudget

from .conditioned import ConditionedEngine
from .engine import Arrays, Engine
from .fields import control_range, varied_entries
from .hardware.meter import HardwareMeter
from .hardware.robot import Robot, find_robot
from .model import compile_model, keyframe_index, with_contact_sensor
from .named_views import NamedViews
from .rng import draw_count
from .sim import SharedModel, Sim, count_step, has_read_model, has_read_numbers, peaks_of, set_last_action
from .task import MujocoTask, overrides
from .task_copies import TaskCopies, attributes
from .trajectory import TrajectoryRecorder

E = TypeVar("E", bound=Engine)


class MujocoSimulation(ABC, Generic[E]):
    """The part of a MujocoTask's simulation that is the same on every engine.

    A subclass makes it a `HostSimulation` or a `DeviceSimulation`.
    """

    device: str | None = None
    # The policy's action in this step, where a delay gives `act` another.
    _newest_action: Tree | None

    def __init__(self, task: MujocoTask, options: SimulationOptions, arrays: Arrays, engine_name: str) -> None:
        self._copies = TaskCopies(task, options.original_task)
        self._width = options.width
        self._arrays = arrays
        task_model = compile_model(task)
        self._model = task_model
        if task.robot is not None:
            self._model = with_contact_sensor(task, task_model)
        # Reports give this hash, so that runs with and without hardware=True are of one task.
        reported_sha256 = model_sha256(self._model)
        self._robot = None
        if options.hardware:
            self._robot = _measured_robot(task, self._model)
            self._model = with_contact_sensor(task, task_model, each_body=True)
        self._model_sha256 = model_sha256(self._model)
        self._added_sensors = self._model.nsensor - task_model.nsensor
        self._tracked = None
        if task.tracked is not None:
            self._tracked = tracked_point(task_model, task.tracked)
        self._keyframe = keyframe_index(self._model, task.keyframe)
        self._substeps = substeps_of(task)
        self._dt = float(self._model.opt.timestep) * self._substeps
        self._max_steps = max_steps(task, self._dt)
        self._shared = SharedModel(self._model, NamedViews(self._model), self._dt, options.split)
        self.actions = _action_space(task, self._model)
        self.disturbances = _disturbance_space(task, self.actions)
        self._has_own_act = overrides(task, "act")
        # With the default act, actions are clipped before they become controls.
        self._control_range = None
        if self._has_own_act:
            self._control_range = [arrays.constant(bound) for bound in control_range(self._model)]
        self.parts = _definition(task, task_model)
        self.setup = TaskSetup(
            source=f"{type(task).__module__}.{type(task).__qualname__}",
            engine=engine_name,
            dt=self._dt,
            max_steps=self._max_steps,
            model_sha256=reported_sha256,
            has_stages=overrides(task, "stages"),
            has_margins=overrides(task, "margins"),
        )
        refuse_inapplicable(options.conditions, self._model, self.setup)
        self.setup = replace(self.setup, push_axes=planar_axes(options.conditions, self._model))

    def running(self) -> AbstractContextManager[None]:
        return self._copies.running()

    def starting_conditions(self) -> Mapping[Quantity, Array]:
        fields = [self._arrays.on_host(self._engine.field(name)) for name in ("qpos", "qvel", "mocap_pos")]
        entries = varied_entries(self._model, self._conditioned.own_parameters())
        varied = {Quantity(name): values for name, values in entries.items()}
        return varied | named_state(self._model, *fields)

    def model_hashes(self) -> Mapping[int, str]:
        # A row's state holds the fields that the task wrote.
        return {}

    def note_newest_action(self, action: Tree) -> None:
        self._newest_action = action

    def scene(self, row: int) -> tuple[Any, Any]:
        return self._conditioned.scene(row)

    def notices(self) -> list[Notice]:
        found = list(derived_field_writes(self._conditioned.own_written_fields()))
        for written in (self._model_at_start, WrittenModel(self._model, self._conditioned.own_parameters())):
            found += [*unused_field_writes(written), *ignored_contact_writes(written)]
        return list(dict.fromkeys(found))

    def close(self) -> None:
        self._forget_batch()
        while self._shared.renderers:
            _, renderer = self._shared.renderers.popitem()
            renderer.close()

    @abstractmethod
    def _new_engine(self) -> E:
        """Return an engine for a new batch."""

    def _forget_batch(self) -> None:
        self._copies.forget()
        for name in ("_task", "_engine", "_conditioned", "_sim", "_meter", "_recorder", "_traces", "_stacked"):
            vars(self).pop(name, None)

    @property
    def draws(self) -> int:
        """The number of draws from `sim.rng` in this batch.

        Each draw advances every row's stream.
        """
        return draw_count(self._sim.rng)

    @property
    def reads_numbers(self) -> bool:
        """Whether the task has read `sim.numbers` in this batch."""
        return has_read_numbers(self._sim)

    def _new_batch(self, rows: BatchRows) -> None:
        # Free the old batch first, so that only one is in memory at a time.
        self._forget_batch()
        self._task = self._copies.renew()
        self._has_substep = overrides(self._task, "substep")
        self._engine = self._new_engine()
        self._conditioned = ConditionedEngine(self._engine, self._model, rows.conditions, self.setup)
        self._sim = Sim(self._shared, self._conditioned, rows)
        self._newest_action = None
        set_last_action(self._sim, self._arrays.adopt(np.zeros((self._width, *self.actions.zero().shape))))
        self._traces: dict[str, list[Any]] = {}
        self._stacked: dict[str, Array] = {}
        self._ending_names: dict[str, None] = {}

    def _start(self) -> Tree:
        """Run the task's `reset`, and return the first observation."""
        self._task.reset(self._sim)
        self._conditioned.start()
        observation = self._observe()
        self._meter = self._new_meter()
        self._recorder = TrajectoryRecorder(self._task, self._sim, self._engine, self._tracked, self._meter)
        self._check_model()
        self._model_at_start = WrittenModel(self._model, self._conditioned.own_parameters())
        return observation

    def _new_meter(self) -> HardwareMeter | None:
        if self._robot is None:
            return None
        return HardwareMeter(self._model, self._robot, self._engine, self._substeps)

    def _begin_action(self, action: Tree) -> None:
        self._keep_last_action(action)
        peaks_of(self._sim).open()
        if self._meter is not None:
            self._meter.begin_action(action)

    def _advance(self, action: Tree, disturbance: Tree | None) -> Any:
        """Simulate one action.

        Return the rows whose controls were clamped, if the task has its own `act`.
        """
        self._begin_action(action)
        task, sim, engine = self._task, self._sim, self._engine
        self._conditioned.before_acting(sim.step)
        task.act(sim, action)
        if disturbance is not None:
            task.disturb(sim, disturbance)
        if self._has_substep:
            for _ in range(self._substeps):
                task.substep(sim)
                self._conditioned.step(1)
        else:
            self._conditioned.step(self._substeps)
        self._conditioned.after_acting()
        count_step(sim)
        if self._control_range is None:
            return None
        controls = engine.field("ctrl")
        low, high = self._control_range
        return ((controls < low) | (controls > high)).any(axis=1)

    def _keep_last_action(self, action: Tree) -> None:
        if self._newest_action is not None:
            action = self._newest_action
        # The task's own act may write into its argument.
        if self._has_own_act:
            action = map_leaves(self._arrays.copy, action)
        set_last_action(self._sim, action)

    def _endings(self) -> dict[str, Any]:
        endings = {}
        for name, value in named_values(self._task.endings(self._sim), "endings").items():
            if name not in self._ending_names:
                check_ending_name(name)
                self._ending_names[name] = None
            held = self._arrays.adopt(value)
            endings[name] = held
            if held.dtype != self._arrays.xp.bool or held.shape != (self._width,):
                raise PolicyEvalError(
                    f"endings()[{name!r}] is {held.dtype} of shape {tuple(held.shape)}, but must be a boolean for each "
                    f"episode: shape ({self._width},). Compare one column, as in sim.qpos[:, 0] > 1."
                )
        return endings

    def _measure(self) -> tuple[Any, tuple[Any, ...]]:
        """Record the signals and the trajectory, and return the reward and the margins."""
        reward = self._reward()
        self._record_signals()
        margins = self._recorder.read()
        if self._sim.step == 1:
            signals = {name: series[0].nbytes for name, series in self._traces.items()}
            TraceBudget(self._width, self._max_steps).spend(self._recorder.step_bytes() | signals)
        return reward, margins

    def _evidence(self, row: int, steps: int) -> Evidence:
        return Evidence(
            ending_names=self._ending_names,
            signals=self._traces.keys,
            # A rule may keep its episode, so this must not lead to whichever batch runs later.
            trace=partial(_trace, self._arrays, self._traces, self._stacked, row, steps),
            at_end=self._traces.keys,
            info=None,
            mj_data=partial(self._engine.ended_data, row),
            trajectory=self._recorder.trajectory(row, steps),
            running=self._copies.running,
        )

    def _reward(self) -> Any:
        value = self._task.reward(self._sim)
        # A constant is meant for every row. An array's scalar is more likely a sum over the batch
        # by mistake.
        if type(value) in (int, float):
            value = np.full(self._width, value)
        reward = self._arrays.doubles(value)
        if reward.shape != (self._width,):
            raise PolicyEvalError(
                f"reward() returned shape {tuple(reward.shape)}, but must give a number for each episode: "
                f"({self._width},). Sums need axis=1."
            )
        return reward

    def _record_signals(self) -> None:
        signals = peaks_of(self._sim).close(named_values(self._task.signals(self._sim), "signals"))
        if self._sim.step == 1:
            self._traces.update({name: [] for name in signals})
        elif signals.keys() != self._traces.keys():
            raise PolicyEvalError(
                f"signals() returned {choices(signals)} at step {self._sim.step}, but {choices(self._traces)} at "
                "first. Return the same names at every step, and give each of sim.peak's in every action."
            )
        for name, value in signals.items():
            self._traces[name].append(self._check_rows(self._arrays.copy(value), "a signal", name))

    def _observe(self) -> Tree:
        given = self._task.observe(self._sim)
        self._conditioned.pass_on_writes()
        if self.device is None and type(given) is np.ndarray and given.dtype.kind == "f":
            return self._check_rows(given, "observe()")
        observation = self._arrays.adopt_tree(given)
        return map_leaves(lambda leaf: self._check_rows(leaf, "observe()"), observation)

    def _check_rows(self, array: Any, what: str, name: str | None = None) -> Any:
        """Return `array`, after checking that it has a row for each episode."""
        if array.shape[:1] == (self._width,):
            return array
        if name is not None:
            what = f"{what}, {name!r},"
        raise PolicyEvalError(
            f"{what} has shape {tuple(array.shape)}, but needs a row for each episode: "
            f"({self._width}, ...). The first axis of sim's fields is the batch; join them with axis=1."
        )

    def _check_model(self) -> None:
        if has_read_model(self._sim) and model_sha256(self._model) != self._model_sha256:
            raise PolicyEvalError(
                "the task wrote to sim.model, which the running episodes do not see. "
                'Write the field on sim instead, as in sim.body("pole").mass = 2 or sim.opt.gravity[:, 2] = -3.7.'
            )


def _trace(
    arrays: Arrays, traces: dict[str, list[Any]], stacked: dict[str, Array], row: int, steps: int, name: str
) -> Array:
    """Return one row of a signal, which moves from `traces` to `stacked` when it is first read."""
    if name not in stacked:
        stacked[name] = arrays.stack_on_host(traces[name])
        traces[name] = []
    return stacked[name][:steps, row]


def _measured_robot(task: MujocoTask, model: Any) -> Robot:
    if task.robot is None:
        raise PolicyEvalError(
            f'hardware=True needs to know the robot. Set {type(task).__name__}.robot to its root body, such as "trunk".'
        )
    return find_robot(model, task.robot)


def substeps_of(task: MujocoTask) -> int:
    """Return the number of physics steps in one action."""
    return whole_number(task.substeps, "substeps", 1, MAX_STEPS)


def max_steps(task: MujocoTask, dt: float) -> int:
    """Return the most actions in an episode, each of which takes `dt` seconds."""
    time_limit = seconds(task.time_limit, "time_limit")
    # The tolerance keeps a rounding error, as in 0.3 / 0.1, from adding a step.
    steps = max(1, math.ceil(time_limit / dt - 1e-6))
    if steps > MAX_STEPS:
        raise PolicyEvalError(f"time_limit makes {steps:,} steps, and the most is {MAX_STEPS:,}. Lower it.")
    return steps


def _definition(task: MujocoTask, model: Any) -> TaskDefinition:
    classes = [cls for cls in type(task).__mro__ if cls not in MujocoTask.__mro__]
    parameters = {}
    for name, value in attributes(task).items():
        if name in ("model", "name", "labels", "tracked", "robot"):
            continue
        # Otherwise a setting that a later release adds would look like a change to the task.
        if hasattr(MujocoTask, name) and _is_default(name, value):
            continue
        parameters[name] = value
    return TaskDefinition(classes, parameters, model)


def _is_default(name: str, value: object) -> bool:
    default = getattr(MujocoTask, name)
    return value is default or (isinstance(value, int | float) and value == default)


def _action_space(task: MujocoTask, model: Any) -> ActionSpace:
    own_act = overrides(task, "act")
    if own_act and task.action_size is None and task.action_bounds is None:
        return Undeclared(model.nu)
    size = model.nu
    if task.action_size is not None:
        size = whole_number(task.action_size, "action_size", 1, MAX_STEPS)
    if not own_act and size != model.nu:
        raise PolicyEvalError(f"action_size is {size}, but the model has {model.nu} controls. Write an act() for it.")
    if task.action_bounds is None and not own_act:
        return Continuous(*control_range(model))
    return bounded("action", size, task.action_bounds)


def _disturbance_space(task: MujocoTask, actions: ActionSpace) -> ActionSpace | None:
    if not overrides(task, "disturb"):
        return None
    return disturbance_space(actions, task.disturbance_size, task.disturbance_bounds)
