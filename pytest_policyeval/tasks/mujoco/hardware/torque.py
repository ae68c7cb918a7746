"""Computes the torques that a robot's actuators ask for, over their limits.

MuJoCo keeps a force only as it is after the limits, so the one before them is computed here.
Arrays have the axes (rows, substeps, actuators). The first two may have length 1.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import mujoco
import numpy as np

from pytest_policyeval.arrays.trees import Array
from pytest_policyeval.tasks.mujoco.engine import Engine, row_values
from pytest_policyeval.tasks.mujoco.fields import clamps_controls

from .robot import Robot


class _Limits(NamedTuple):
    """The reciprocals of some lower and upper limits. Each is 0 where there is no limit."""

    over_low: Any
    over_high: Any


class _SharedLimits(NamedTuple):
    """Limits on sums of the actuators' forces, as a joint or a tendon has."""

    # The weight of each actuator's force.
    gear: Any
    # A matrix that says which actuators (its rows) go into each sum (its columns).
    members: Any
    limits: _Limits


class TorqueRatios:
    """The actuators' laws and limits, as each row's model has them when this is made."""

    def __init__(self, model: Any, robot: Robot, engine: Engine) -> None:
        self._model = model
        self._engine = engine
        self._arrays = engine.arrays
        self._xp = engine.arrays.xp
        actuators = robot.actuators
        self._controls = self._arrays.constant(model.actuator_ctrladr[actuators], np.int64)
        self._outputs = self._arrays.constant(model.actuator_outadr[actuators], np.int64)
        self._init_law(robot)
        self._init_limits(robot)

    def _init_law(self, robot: Robot) -> None:
        model, actuators = self._model, robot.actuators
        has_affine_gain = _has_affine_gain(model, robot)
        has_bias = _has_bias(model, robot)
        gains = self._field("actuator_gainprm", actuators)
        biases = self._field("actuator_biasprm", actuators)
        # Each is a constant, a factor on the actuator's length and a factor on its velocity.
        self._gain = [gains[..., 0]]
        if has_affine_gain.any():
            self._gain += [gains[..., term] * self._arrays.constant(has_affine_gain) for term in (1, 2)]
        self._bias = []
        if has_bias.any():
            self._bias = [biases[..., term] * self._arrays.constant(has_bias) for term in range(3)]

        has_state = model.actuator_actadr[actuators] >= 0
        last_state = model.actuator_actadr[actuators] + model.actuator_actnum[actuators] - 1
        self._has_state = self._arrays.constant(has_state)
        self._states = self._arrays.constant(np.where(has_state, last_state, 0), np.int64)
        self._acts_early = self._field("actuator_actearly", actuators) != 0

    def _init_limits(self, robot: Robot) -> None:
        model, xp = self._model, self._xp
        controls = model.actuator_ctrladr[robot.actuators]
        is_limited = self._field("actuator_ctrllimited", controls) != 0
        control_ranges = self._field("actuator_ctrlrange", controls)
        self._control_limits = self._limits(is_limited & self._arrays.constant(robot.is_motor), control_ranges)
        self._has_motors = bool(robot.is_motor.any())
        # A set point beyond its range is clamped, and only then asks for a torque.
        is_set_point = is_limited & self._arrays.constant(~robot.is_motor & clamps_controls(model))
        self._lowest_input = xp.where(is_set_point, control_ranges[..., 0], -np.inf)
        self._highest_input = xp.where(is_set_point, control_ranges[..., 1], np.inf)

        self._force_limits = self._limits(
            self._field("actuator_forcelimited", robot.actuators) != 0,
            self._field("actuator_forcerange", robot.actuators),
        )
        gear = self._field("actuator_gear", model.actuator_outadr[robot.actuators])[..., 0]
        shared = [self._shared_limits("jnt", robot.joints, gear), self._shared_limits("tendon", robot.tendons, 1.0)]
        self._shared = [each for each in shared if each is not None]

    def _shared_limits(self, kind: str, targets: Array, gear: Any) -> _SharedLimits | None:
        """Return the limits of the joints or tendons that the actuators drive, or None if no row has any."""
        flag = f"{kind}_actfrclimited"
        driven = np.unique(targets[targets >= 0])
        if self._engine.parameter(flag) is None:
            driven = driven[getattr(self._model, flag)[driven].astype(bool)]
        if not len(driven):
            return None
        members = self._arrays.constant((targets[:, None] == driven).astype(float))
        limits = self._limits(self._field(flag, driven) != 0, self._field(f"{kind}_actfrcrange", driven))
        return _SharedLimits(gear, members, limits)

    def _field(self, name: str, indices: Array) -> Any:
        """Return a copy of some entries of a model field, which later writes do not reach."""
        values = row_values(self._engine, self._model, name)
        return values[:, None, self._arrays.constant(indices, np.int64)]

    def _limits(self, is_limited: Any, ranges: Any) -> _Limits:
        # A range such as (0, 5) limits one direction. In the other, there is nothing to divide by.
        low, high = ranges[..., 0], ranges[..., 1]
        over_low = 1 / self._xp.where(is_limited & (low < 0), low, -np.inf)
        over_high = 1 / self._xp.where(is_limited & (high > 0), high, np.inf)
        return _Limits(over_low, over_high)

    def largest(self, readings: Mapping[str, Any]) -> Any:
        """Return the largest ratio of any actuator, for each row and substep.

        Args:
            readings: The fields of `MjData` after each substep. If the model has activations,
                they include "act" and "act before".
        """
        xp = self._xp
        controls = readings["ctrl"][..., self._controls]
        inputs = xp.minimum(xp.maximum(controls, self._lowest_input), self._highest_input)
        if "act" in readings:
            after, before = readings["act"][..., self._states], readings["act before"][..., self._states]
            inputs = xp.where(self._has_state, xp.where(self._acts_early, after, before), inputs)
        forces = self._affine(self._gain, readings) * inputs
        if self._bias:
            forces = forces + self._affine(self._bias, readings)

        ratios = _ratios(xp, forces, self._force_limits)
        if self._has_motors:
            ratios = xp.maximum(ratios, _ratios(xp, controls, self._control_limits))
        largest = xp.max(ratios, axis=2)
        for gear, members, limits in self._shared:
            largest = xp.maximum(largest, xp.max(_ratios(xp, (forces * gear) @ members, limits), axis=2))
        # This turns a negative zero into a plain one.
        return abs(largest)

    def _affine(self, terms: list[Any], readings: Mapping[str, Any]) -> Any:
        if len(terms) == 1:
            return terms[0]
        length = readings["actuator_length"][..., self._outputs]
        velocity = readings["actuator_velocity"][..., self._outputs]
        return terms[0] + terms[1] * length + terms[2] * velocity


def needs_motion(model: Any, robot: Robot) -> bool:
    """Return whether any actuator's force depends on its length or its velocity."""
    return bool(_has_affine_gain(model, robot).any() or _has_bias(model, robot).any())


def _has_affine_gain(model: Any, robot: Robot) -> Array:
    return np.asarray(model.actuator_gaintype[robot.actuators] == int(mujoco.mjtGain.mjGAIN_AFFINE))


def _has_bias(model: Any, robot: Robot) -> Array:
    return np.asarray(model.actuator_biastype[robot.actuators] == int(mujoco.mjtBias.mjBIAS_AFFINE))


def _ratios(xp: Any, values: Any, limits: _Limits) -> Any:
    return xp.maximum(values * limits.over_low, values * limits.over_high)
