"""Refuses the physical conditions that a model cannot have."""

from collections.abc import Mapping
from typing import Any

import mujoco

from pytest_policyeval.base.errors import PolicyEvalError, choices
from pytest_policyeval.schema.conditions.base import Condition
from pytest_policyeval.schema.conditions.built_in import CameraShift, MotorStrength, Payload, Push
from pytest_policyeval.schema.setup import TaskSetup

from .pushes import refuse_mistimed_pushes

# The force of these types is proportional to known parameters.
_SCALABLE_GAINS = ("mjGAIN_FIXED", "mjGAIN_AFFINE", "mjGAIN_MUSCLE")
_SCALABLE_BIASES = ("mjBIAS_NONE", "mjBIAS_AFFINE", "mjBIAS_MUSCLE")
_APPLY_IT_YOURSELF = "Declare a vary.Real, and apply it in the task"


def refuse_inapplicable(conditions: Mapping[str, Condition], model: Any, setup: TaskSetup) -> None:
    """Raise for the first physical condition that cannot be applied to this task."""
    for name, condition in conditions.items():
        if isinstance(condition, Push | Payload):
            _check_body(name, condition.body, model)
        elif isinstance(condition, CameraShift):
            _check_camera(name, condition.camera, model)
        elif isinstance(condition, MotorStrength):
            _check_actuators(name, model)
    refuse_mistimed_pushes(conditions, setup)


def _check_body(name: str, body: str, model: Any) -> None:
    can_move = {model.body(index).name: model.body_dofnum[weld] > 0 for index, weld in enumerate(model.body_weldid)}
    movable = choices(each for each in can_move if each and can_move[each])
    if body not in can_move:
        raise PolicyEvalError(
            f"the condition {name!r} names the body {body!r}, which the model lacks. Its moving bodies are: {movable}."
        )
    if not can_move[body]:
        raise PolicyEvalError(
            f"the condition {name!r} names the body {body!r}, which no force can move, since it has no joint. "
            f"The model's moving bodies are: {movable}."
        )


def _check_camera(name: str, camera: str, model: Any) -> None:
    cameras = [model.camera(index).name for index in range(model.ncam)]
    if camera not in cameras:
        raise PolicyEvalError(
            f"the condition {name!r} names the camera {camera!r}, which the model lacks. "
            f"Its named cameras are: {choices(filter(None, cameras))}."
        )


def _check_actuators(name: str, model: Any) -> None:
    if not len(model.actuator_gaintype):
        raise PolicyEvalError(f"the condition {name!r} scales actuators, and the model has none. {_APPLY_IT_YOURSELF}.")
    for index, (gain, bias) in enumerate(zip(model.actuator_gaintype, model.actuator_biastype, strict=True)):
        is_scalable = mujoco.mjtGain(gain).name in _SCALABLE_GAINS and mujoco.mjtBias(bias).name in _SCALABLE_BIASES
        if not is_scalable or model.actuator_plugin[index] >= 0:
            raise PolicyEvalError(
                f"the condition {name!r} cannot scale the actuator {model.actuator(index).name or index!r}, whose "
                f"force is not that of a motor, an affine servo or a muscle. {_APPLY_IT_YOURSELF}."
            )
