"""Reads one batch's forces, torques and work at every substep, and sums them up for each action."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import numpy as np

from pytest_policyeval.arrays.trees import Array, Tree, leaves
from pytest_policyeval.metrics.trajectory import HardwareSeries
from pytest_policyeval.tasks.mujoco.engine import Engine, row_values

from .robot import Robot
from .torque import TorqueRatios, needs_motion

# A torque this near its limit is at it. An action that was clipped in float32 may be a little inside.
_SATURATED = 1 - 1e-6
# Readings wait until there are this many, counted over rows and substeps. For a small robot,
# working on each substep's alone costs half as much as the physics.
_READINGS_AT_ONCE = 4096


class HardwareMeter:
    """The `SubstepWatcher` that records a `HardwareSeries` for each row. Make it just after the batch's reset.

    Args:
        model: The `MjModel` that every row starts from. Its last sensors are those of the robot's bodies.
        robot: Its robot.
        engine: The batch's engine.
        substeps: The physics steps in each action.
    """

    def __init__(self, model: Any, robot: Robot, engine: Engine, substeps: int) -> None:
        self._model = model
        self._robot = robot
        self._engine = engine
        self._arrays = engine.arrays
        self._substeps = substeps
        self._dofs = self._arrays.constant(robot.dofs, np.int64)
        self._first_body_reading = int(model.sensor_adr[model.nsensor - len(robot.bodies)])
        self.fields = ["sensordata", "ctrl", "qfrc_actuator", "qvel"]
        if needs_motion(model, robot):
            self.fields += ["actuator_length", "actuator_velocity"]
        if model.na:
            self.fields.append("act")
        engine.watch(self)

        # Values pass through these in turn. Each list holds pieces with the axes (rows, time, ...).
        self._readings: defaultdict[str, list[Any]] = defaultdict(list)
        self._by_substep: defaultdict[str, list[Any]] = defaultdict(list)
        self._by_action: defaultdict[str, list[Any]] = defaultdict(list)
        self._on_host: dict[str, Array] = {}
        # These have an array for each action that is not yet summed up. The first two have one more, from before.
        self._positions = [self._position()]
        self._actions: list[Any] = []
        self._weights: list[Any] = []
        self._read_model()

    def _read_model(self) -> None:
        xp = self._arrays.xp
        self._model_writes = self._engine.model_writes
        self._torques = TorqueRatios(self._model, self._robot, self._engine)
        bodies = self._arrays.constant(self._robot.bodies, np.int64)
        mass = xp.sum(row_values(self._engine, self._model, "body_mass")[:, bodies], axis=1)
        gravity = self._lengths(row_values(self._engine, self._model, "opt.gravity"))
        self._weight = self._arrays.doubles(xp.broadcast_to(mass * gravity, (self._engine.width,)))

    def _position(self) -> Any:
        return self._arrays.doubles(self._engine.body_position(self._robot.root)[:, :2])

    def _lengths(self, vectors: Any) -> Any:
        return self._arrays.xp.sqrt(self._arrays.xp.sum(vectors * vectors, axis=-1))

    def begin_action(self, action: Tree) -> None:
        """Keep a copy of an action. Call it before the task can change it."""
        parts = [self._arrays.doubles(leaf).reshape(self._engine.width, -1) for leaf in leaves(action)]
        joined = self._arrays.xp.concat(parts, axis=1)
        if not self._actions:
            # The first action has none before it.
            self._actions.append(joined)
        self._actions.append(joined)

    def before_steps(self) -> None:
        if self._engine.model_writes != self._model_writes:
            # The readings so far are of the model as it was.
            self._measure_substeps()
            self._read_model()
        if self._model.na:
            self._activations = self._arrays.copy(self._engine.field("act"))

    def after_steps(self, readings: Mapping[str, Any]) -> None:
        for name, values in readings.items():
            self._readings[name].append(values)
        if self._model.na:
            self._readings["act before"] += [self._activations[:, None], readings["act"][:, :-1]]
            self._activations = readings["act"][:, -1]

    def end_action(self) -> None:
        """Note where the action has left the robot."""
        self._positions.append(self._position())
        self._weights.append(self._weight)
        if len(self._weights) * self._substeps * self._engine.width >= _READINGS_AT_ONCE:
            self._sum_up_actions()

    def step_bytes(self) -> int:
        """Return the bytes that are kept of one action of the batch."""
        return len(fields(HardwareSeries)) * self._engine.width * np.dtype(np.float64).itemsize

    def series(self, row: int, steps: int) -> HardwareSeries | None:
        """Return one row's first `steps` actions, or None without any. Call it only when every row has ended."""
        if self._weights:
            self._sum_up_actions()
        for name, values in self._joined(self._by_action).items():
            self._on_host[name] = self._arrays.on_host(values)
        if not steps:
            return None
        return HardwareSeries(**{name: values[row, :steps] for name, values in self._on_host.items()})

    def _joined(self, pieces: dict[str, list[Any]]) -> dict[str, Any]:
        """Join each list along the time axis, and empty `pieces`."""
        return {name: self._arrays.xp.concat(pieces.pop(name), axis=1) for name in list(pieces)}

    # A row that has diverged holds anything. It is reported as a simulation problem.
    @np.errstate(all="ignore")
    def _measure_substeps(self) -> None:
        xp = self._arrays.xp
        readings = self._joined(self._readings)
        if not readings:
            return
        squares = readings["sensordata"][..., self._first_body_reading :] ** 2
        squared_forces = squares[..., 0::3] + squares[..., 1::3] + squares[..., 2::3]
        # A step moves a joint at the velocity that it ends with.
        powers = abs(readings["qfrc_actuator"] * readings["qvel"])[..., self._dofs]
        self._by_substep["force"].append(xp.sqrt(xp.max(squared_forces, axis=2)))
        self._by_substep["ratio"].append(self._torques.largest(readings))
        self._by_substep["power"].append(xp.sum(powers, axis=2))

    @np.errstate(all="ignore")
    def _sum_up_actions(self) -> None:
        xp, doubles = self._arrays.xp, self._arrays.doubles
        self._measure_substeps()
        shape = (self._engine.width, -1, self._substeps)
        substeps = {name: doubles(values).reshape(shape) for name, values in self._joined(self._by_substep).items()}
        positions = xp.stack(self._positions, axis=1)
        actions = xp.stack(self._actions, axis=1)
        summed = HardwareSeries(
            body_forces=xp.max(substeps["force"], axis=2),
            torque_ratios=xp.max(substeps["ratio"], axis=2),
            saturation=xp.mean(doubles(substeps["ratio"] >= _SATURATED), axis=2),
            work=xp.sum(substeps["power"], axis=2) * float(self._model.opt.timestep),
            distances=self._lengths(positions[:, 1:] - positions[:, :-1]),
            weights=xp.stack(self._weights, axis=1),
            action_changes=self._lengths(actions[:, 1:] - actions[:, :-1]),
        )
        for name, values in vars(summed).items():
            self._by_action[name].append(values)
        self._positions = self._positions[-1:]
        self._actions = self._actions[-1:]
        self._weights = []
