"""Reads one batch's forces, torques and work at every substep, and sums them up for each action."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pytest_policyeval.arrays.trees import Tree, leaves
from pytest_policyeval.tasks.mujoco.engine import Engine, row_values

from .robot import Robot
from .torque import TorqueRatios

# A torque this near its limit is at it. An action that was clipped in float32 may be a little inside.
_SATURATED = 1 - 1e-6


class HardwareMeter:
    """A `SubstepWatcher` that gives the values of a `HardwareSeries`. Make it just after the batch's reset.

    Args:
        model: The `MjModel` that every row starts from.
        robot: Its robot.
        engine: The batch's engine.
        first_body_reading: Where the net forces on the robot's bodies start in `sensordata`. They
            run to its end.
    """

    def __init__(self, model: Any, robot: Robot, engine: Engine, first_body_reading: int) -> None:
        self._model = model
        self._robot = robot
        self._engine = engine
        self._arrays = engine.arrays
        self._first_body_reading = first_body_reading
        self._dofs = self._arrays.constant(robot.dofs, np.int64)
        self._controls = engine.field("ctrl")
        self.fields = ["sensordata", "actuator_length", "actuator_velocity", "qfrc_actuator", "qvel"]
        if model.na:
            self.fields.append("act")
        self._first_states: Any = None
        self._last_action: Any = None
        self._action_change = self._arrays.doubles(np.zeros(engine.width))
        self._last_position = self._position()
        # Each of these holds an array of shape (rows, substeps) for each of the action's calls of the engine.
        self._squared_forces: list[Any] = []
        self._ratios: list[Any] = []
        self._powers: list[Any] = []
        self._read_model()
        engine.watch(self)

    def _read_model(self) -> None:
        xp = self._arrays.xp
        self._model_writes = self._engine.model_writes
        self._torques = TorqueRatios(self._model, self._robot, self._engine)
        bodies = self._arrays.constant(self._robot.bodies, np.int64)
        mass = xp.sum(row_values(self._engine, self._model, "body_mass")[:, bodies], axis=1)
        gravity = self._lengths(row_values(self._engine, self._model, "opt.gravity"))
        self._weight = self._arrays.doubles(xp.broadcast_to(mass * gravity, (self._engine.width,)))

    def _position(self) -> Any:
        return self._arrays.doubles(self._engine.field("xpos")[:, self._robot.root, :2])

    def _lengths(self, vectors: Any) -> Any:
        return self._arrays.xp.sqrt(self._arrays.xp.sum(vectors * vectors, axis=1))

    def note_action(self, action: Tree) -> None:
        """Measure how far an action is from the one before. Call it before the task can change it."""
        parts = [self._arrays.doubles(leaf).reshape(self._engine.width, -1) for leaf in leaves(action)]
        joined = self._arrays.xp.concat(parts, axis=1)
        if self._last_action is not None:
            with np.errstate(all="ignore"):
                self._action_change = self._lengths(joined - self._last_action)
        self._last_action = joined

    def before_steps(self) -> None:
        if self._engine.model_writes != self._model_writes:
            self._read_model()
        if self._model.na:
            self._first_states = self._arrays.copy(self._engine.field("act"))

    def after_steps(self, readings: Mapping[str, Any]) -> None:
        xp = self._arrays.xp
        # A row that has diverged holds anything. It is reported as a simulation problem.
        with np.errstate(all="ignore"):
            squares = readings["sensordata"][..., self._first_body_reading :] ** 2
            self._squared_forces.append(xp.max(squares[..., 0::3] + squares[..., 1::3] + squares[..., 2::3], axis=2))
            self._ratios.append(self._torques.largest(self._controls, self._first_states, readings))
            # A step moves a joint at the velocity that it ends with.
            power = abs(readings["qfrc_actuator"] * readings["qvel"])
            self._powers.append(xp.sum(power[..., self._dofs], axis=2))

    def take(self) -> dict[str, Any]:
        """Return each row's values for the action that has just been simulated, by field of `HardwareSeries`."""
        xp, doubles = self._arrays.xp, self._arrays.doubles
        ratios = xp.concat(self._ratios, axis=1)
        position = self._position()
        with np.errstate(all="ignore"):
            values = {
                "body_forces": xp.sqrt(doubles(xp.max(xp.concat(self._squared_forces, axis=1), axis=1))),
                "torque_ratios": doubles(xp.max(ratios, axis=1)),
                "saturation": xp.sum(doubles(ratios >= _SATURATED), axis=1) / ratios.shape[1],
                "work": xp.sum(doubles(xp.concat(self._powers, axis=1)), axis=1) * float(self._model.opt.timestep),
                "distances": self._lengths(position - self._last_position),
                "weights": self._weight,
                "action_changes": self._action_change,
            }
        self._last_position = position
        self._squared_forces, self._ratios, self._powers = [], [], []
        return values
