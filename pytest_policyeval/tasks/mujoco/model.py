"""Compiles a task's MuJoCo model."""

import copy
import os
from pathlib import Path
from typing import Any

import mujoco

from pytest_policyeval.base.errors import PolicyEvalError, choices
from pytest_policyeval.base.formatting import utf8_path
from pytest_policyeval.base.validation import seconds

from .hardware.robot import bodies_below
from .task import MujocoTask

# The sensor ranks contacts by their whole force, so it takes several to be sure of the largest
# normal one.
_CONTACTS_READ = 8
# The value of reduce="maxforce" for a contact sensor, and that of reduce="netforce".
_REDUCE_TO_LARGEST = 2
_REDUCE_TO_SUM = 3
_FORCE = 1 << int(mujoco.mjtConDataField.mjCONDATA_FORCE)


def compile_model(task: MujocoTask) -> Any:
    """Return a new `MjModel` for the task. The user's own spec or model is not changed."""
    source = task.model
    if isinstance(source, mujoco.MjModel):
        model = copy.copy(source)
    elif isinstance(source, mujoco.MjSpec):
        model = source.copy().compile()
    elif isinstance(source, str) and source.lstrip().startswith("<"):
        raise PolicyEvalError("model holds XML text. Wrap it: model = mujoco.MjSpec.from_string(XML).")
    elif isinstance(source, str | os.PathLike):
        path = Path(source)
        if not path.is_file():
            raise PolicyEvalError(
                f"the model file {path.absolute()} does not exist. To find one beside the task's code, "
                f"write Path(__file__).with_name({path.name!r})."
            )
        if path.suffix == ".mjb":
            model = mujoco.MjModel.from_binary_path(utf8_path(path))
        else:
            model = mujoco.MjModel.from_xml_path(utf8_path(path))
    else:
        raise PolicyEvalError(f"set {type(task).__name__}.model to a path, an MjSpec or an MjModel, not {source!r}.")
    if task.timestep is not None:
        model.opt.timestep = seconds(task.timestep, "timestep")
    return model


def with_contact_sensor(task: MujocoTask, model: Any, *, each_body: bool = False) -> Any:
    """Return the task's model with one more sensor, which reads the largest forces on its robot.

    It follows the task's own sensors. With `each_body`, sensors of the net contact force on each of
    the robot's bodies follow it. Sensors do not change the physics.
    """
    bodies = [model.body(index).name for index in range(1, model.nbody)]
    if task.robot not in bodies:
        raise PolicyEvalError(
            f"robot is {task.robot!r}, which is not a body. The bodies: {choices(filter(None, bodies))}."
        )
    if isinstance(task.model, mujoco.MjModel) or str(task.model).endswith(".mjb"):
        raise PolicyEvalError(
            "robot needs a sensor, which a compiled model cannot be given. Set model to MJCF or an MjSpec."
        )
    if isinstance(task.model, mujoco.MjSpec):
        spec = task.model.copy()
    else:
        spec = mujoco.MjSpec.from_file(utf8_path(task.model))
    spec.add_sensor(
        type=mujoco.mjtSensor.mjSENS_CONTACT,
        objtype=mujoco.mjtObj.mjOBJ_XBODY,
        objname=task.robot,
        intprm=[_FORCE, _REDUCE_TO_LARGEST, _CONTACTS_READ],
    )
    sensed = spec.compile()
    if each_body:
        _add_body_sensors(spec, bodies_below(sensed, str(task.robot)))
        sensed = spec.compile()
    if sensed.opt.disableflags & int(mujoco.mjtDisableBit.mjDSBL_SENSOR):
        raise PolicyEvalError("robot needs a sensor, but the model switches sensors off. Switch them on.")
    sensed.opt.timestep = model.opt.timestep
    return sensed


def _add_body_sensors(spec: Any, bodies: list[int]) -> None:
    """Add a sensor of the net contact force on each of these bodies, to a spec that has been compiled."""
    for body in spec.bodies:
        if body.id in bodies:
            # A sensor finds its body by name. Reports call a body without one by its number.
            body.name = body.name or str(body.id)
            spec.add_sensor(
                type=mujoco.mjtSensor.mjSENS_CONTACT,
                objtype=mujoco.mjtObj.mjOBJ_BODY,
                objname=body.name,
                intprm=[_FORCE, _REDUCE_TO_SUM, 1],
            )


def keyframe_index(model: Any, keyframe: str | int | None) -> int:
    """Return the keyframe's index, or -1 if `keyframe` is None."""
    if keyframe is None:
        return -1
    names = [model.key(index).name for index in range(model.nkey)]
    if keyframe in names:
        return names.index(keyframe)
    if isinstance(keyframe, int) and 0 <= keyframe < model.nkey:
        return keyframe
    raise PolicyEvalError(f"the model has no keyframe {keyframe!r}. Its keyframes: {choices(names)}.")
