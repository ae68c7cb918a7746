"""Finds a robot's bodies and actuators in a model, and refuses those that cannot be measured."""

from dataclasses import dataclass
from typing import Any

import mujoco
import numpy as np

from pytest_policyeval.arrays.trees import Array
from pytest_policyeval.base.errors import PolicyEvalError

_DYNAMICS, _GAIN, _BIAS, _TRANSMISSION = mujoco.mjtDyn, mujoco.mjtGain, mujoco.mjtBias, mujoco.mjtTrn
_LAGS = (_DYNAMICS.mjDYN_NONE, _DYNAMICS.mjDYN_FILTER, _DYNAMICS.mjDYN_FILTEREXACT)
_LEAVE_IT_OUT = "or leave out hardware=True"


@dataclass(frozen=True)
class Robot:
    """The parts of a model that belong to its robot, as indices.

    Attributes:
        root: The root body.
        bodies: The root and the bodies below it.
        dofs: Their degrees of freedom.
        actuators: The actuators that drive any of those.
        is_motor: For each of the actuators, whether its control is a force, and not a set point.
            The control's range is then a limit on the force.
        joints: For each of the actuators, the hinge or slide joint that it drives directly, or -1.
        tendons: For each of the actuators, the tendon that it pulls, or -1.
    """

    root: int
    bodies: Array
    dofs: Array
    actuators: Array
    is_motor: Array
    joints: Array
    tendons: Array


def bodies_below(model: Any, root: str) -> list[int]:
    """Return a body and its descendants."""
    bodies = [model.body(root).id]
    # A body comes after its parent.
    for body in range(bodies[0] + 1, model.nbody):
        if model.body_parentid[body] in bodies:
            bodies.append(body)
    return bodies


def find_robot(model: Any, root: str) -> Robot:
    """Return the robot below a body, after checking that its torques can be measured."""
    bodies = np.array(bodies_below(model, root))
    dofs = np.flatnonzero(np.isin(model.dof_bodyid, bodies))
    driven = {index: moved for index, moved in enumerate(_driven_dofs(model)) if np.isin(moved, dofs).any()}
    if not driven:
        raise PolicyEvalError(
            f"hardware=True measures actuators, and none drives the robot {root!r}. Set robot to the body at its "
            f"root, drive its joints through the model's actuators and not through qfrc_applied, {_LEAVE_IT_OUT}."
        )
    for actuator, moved in driven.items():
        if cause := _why_not_measurable(model, actuator, moved):
            label = model.actuator(actuator).name or actuator
            raise PolicyEvalError(
                f"hardware=True cannot tell what torque the actuator {label!r} asks for, because {cause}. "
                f"Use a motor, position or velocity actuator without that, {_LEAVE_IT_OUT}."
            )
    actuators = np.array(list(driven))
    is_tendon = model.actuator_trntype[actuators] == int(_TRANSMISSION.mjTRN_TENDON)
    robot = Robot(
        root=int(bodies[0]),
        bodies=bodies,
        dofs=dofs,
        actuators=actuators,
        is_motor=np.array([_is_motor(model, actuator) for actuator in driven]),
        joints=np.array([_scalar_joint(model, actuator) for actuator in driven]),
        tendons=np.where(is_tendon, model.actuator_trnid[actuators, 0], -1),
    )
    if not _has_a_limit(model, robot):
        raise PolicyEvalError(
            f"hardware=True compares torques with their limits, and no actuator of the robot {root!r} has one. In "
            "the model, give actuators a forcerange, motors a ctrlrange or joints an actuatorfrcrange, "
            f"{_LEAVE_IT_OUT}."
        )
    return robot


def _driven_dofs(model: Any) -> list[Array]:
    """Return the degrees of freedom that each actuator drives, from the entries of its moment arm."""
    data = mujoco.MjData(model)
    for compute in (mujoco.mj_kinematics, mujoco.mj_comPos, mujoco.mj_tendon, mujoco.mj_transmission):
        compute(model, data)
    driven = []
    for first, count in zip(model.actuator_outadr, model.actuator_outnum, strict=True):
        last = first + count - 1
        end = data.moment_rowadr[last] + data.moment_rownnz[last]
        driven.append(data.moment_colind[data.moment_rowadr[first] : end].copy())
    return driven


def _why_not_measurable(model: Any, actuator: int, driven_dofs: Array) -> str:
    """Say why an actuator's force before its limits is not `gain * input + bias`, or return nothing."""
    is_affine = (
        _DYNAMICS(model.actuator_dyntype[actuator]) in (*_LAGS, _DYNAMICS.mjDYN_INTEGRATOR)
        and _GAIN(model.actuator_gaintype[actuator]) in (_GAIN.mjGAIN_FIXED, _GAIN.mjGAIN_AFFINE)
        and _BIAS(model.actuator_biastype[actuator]) in (_BIAS.mjBIAS_NONE, _BIAS.mjBIAS_AFFINE)
        and model.actuator_ctrlnum[actuator] == model.actuator_outnum[actuator] == 1
        and model.actuator_plugin[actuator] < 0
    )
    if not is_affine:
        return "it has a force law of its own, as muscles, DC motors, PID controllers and plugins do"
    if model.actuator_delay[actuator]:
        return "it has a delay"
    joints = model.dof_jntid[driven_dofs]
    limited = joints[model.jnt_actfrclimited[joints].astype(bool)]
    is_direct = _scalar_joint(model, actuator) >= 0
    if len(limited) and not is_direct:
        return "it drives a joint that has an actuatorfrcrange through a tendon or a site"
    if model.jnt_actgravcomp[limited].any():
        return "its joint has both an actuatorfrcrange and actuatorgravcomp"
    if model.actuator_biasprm[actuator, 1] and _wraps_around(model, actuator):
        return "it is a servo on an orientation"
    return ""


def _wraps_around(model: Any, actuator: int) -> bool:
    """Return whether MuJoCo takes a servo's error modulo a whole turn."""
    target, reference = model.actuator_trnid[actuator]
    if _drives_a_joint(model, actuator):
        return bool(model.jnt_type[target] == int(mujoco.mjtJoint.mjJNT_BALL))
    at_site = model.actuator_trntype[actuator] == int(_TRANSMISSION.mjTRN_SITE)
    translation = model.actuator_gear[model.actuator_outadr[actuator], :3]
    return bool(at_site and reference >= 0 and not translation.any())


def _drives_a_joint(model: Any, actuator: int) -> bool:
    transmission = _TRANSMISSION(model.actuator_trntype[actuator])
    return transmission in (_TRANSMISSION.mjTRN_JOINT, _TRANSMISSION.mjTRN_JOINTINPARENT)


def _scalar_joint(model: Any, actuator: int) -> int:
    target = int(model.actuator_trnid[actuator, 0])
    scalar_types = (int(mujoco.mjtJoint.mjJNT_HINGE), int(mujoco.mjtJoint.mjJNT_SLIDE))
    if _drives_a_joint(model, actuator) and model.jnt_type[target] in scalar_types:
        return target
    return -1


def _is_motor(model: Any, actuator: int) -> bool:
    return (
        _DYNAMICS(model.actuator_dyntype[actuator]) in _LAGS
        and _GAIN(model.actuator_gaintype[actuator]) == _GAIN.mjGAIN_FIXED
        and _BIAS(model.actuator_biastype[actuator]) == _BIAS.mjBIAS_NONE
    )


def _has_a_limit(model: Any, robot: Robot) -> bool:
    motor_controls = model.actuator_ctrladr[robot.actuators[robot.is_motor]]
    return bool(
        model.actuator_forcelimited[robot.actuators].any()
        or model.actuator_ctrllimited[motor_controls].any()
        or model.jnt_actfrclimited[robot.joints[robot.joints >= 0]].any()
        or model.tendon_actfrclimited[robot.tendons[robot.tendons >= 0]].any()
    )
