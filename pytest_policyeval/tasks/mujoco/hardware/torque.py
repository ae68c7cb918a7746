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
        has_affine_gain = model.actuator_gaintype[actuators] == int(mujoco.mjtGain.mjGAIN_AFFINE)
        has_bias = model.actuator_biastype[actuators] == int(mujoco.mjtBias.mjBIAS_AFFINE)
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
        clamps = not model.opt.disableflags & int(mujoco.mjtDisableBit.mjDSBL_CLAMPCTRL)
        is_limited = self._field("actuator_ctrllimited", controls) != 0
        control_ranges = self._field("actuator_ctrlrange", controls)
        self._control_limits = self._limits(is_limited & self._arrays.constant(robot.is_motor), control_ranges)
        self._has_motors = bool(robot.is_motor.any())
        # A set point beyond its range is clamped, and only then asks for a torque.
        is_set_point = is_limited & self._arrays.constant(~robot.is_motor & clamps)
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
        values = row_values(self._engine, self._model, name)
        return values[:, None, self._arrays.constant(indices, np.int64)]

    def _limits(self, is_limited: Any, ranges: Any) -> _Limits:
        # A range such as (0, 5) limits one direction. In the other, there is nothing to divide by.
        low, high = ranges[..., 0], ranges[..., 1]
        over_low = 1 / self._xp.where(is_limited & (low < 0), low, -np.inf)
        over_high = 1 / self._xp.where(is_limited & (high > 0), high, np.inf)
        return _Limits(over_low, over_high)

    def largest(self, controls: Any, first_states: Any, readings: Mapping[str, Any]) -> Any:
        """Return the largest ratio of any actuator, for each row and substep.

        Args:
            controls: Each row's `ctrl`, which is the same in all these substeps.
            first_states: Each row's `act` before the first of them, or None if the model has none.
            readings: The fields of `MjData` after each of them.
        """
        xp = self._xp
        controls = controls[:, None, self._controls]
        inputs = xp.minimum(xp.maximum(controls, self._lowest_input), self._highest_input)
        if first_states is not None:
            inputs = xp.where(self._has_state, self._states_used(first_states, readings["act"]), inputs)
        length = readings["actuator_length"][..., self._outputs]
        velocity = readings["actuator_velocity"][..., self._outputs]
        forces = _affine(self._gain, length, velocity) * inputs
        if self._bias:
            forces = forces + _affine(self._bias, length, velocity)

        ratios = self._ratio(forces, self._force_limits)
        if self._has_motors:
            ratios = xp.maximum(ratios, self._ratio(controls, self._control_limits))
        for gear, members, limits in self._shared:
            ratios = xp.maximum(ratios, self._ratio((forces * gear) @ members, limits))
        return xp.broadcast_to(ratios, length.shape[:2])

    def _states_used(self, first_states: Any, after: Any) -> Any:
        before = self._xp.concat([first_states[:, None], after[:, :-1]], axis=1)
        return self._xp.where(self._acts_early, after[..., self._states], before[..., self._states])

    def _ratio(self, values: Any, limits: _Limits) -> Any:
        return self._xp.max(self._xp.maximum(values * limits.over_low, values * limits.over_high), axis=2)


def _affine(terms: list[Any], length: Any, velocity: Any) -> Any:
    if len(terms) == 1:
        return terms[0]
    return terms[0] + terms[1] * length + terms[2] * velocity
