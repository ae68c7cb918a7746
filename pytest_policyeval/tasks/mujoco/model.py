"""A task's compiled model, and where each named object's values lie in it."""

import copy
import difflib
import os
from pathlib import Path
from typing import Any, NamedTuple

import mujoco
import numpy as np
from mujoco.batch import DATA_FIELDS, MODEL_FIELDS

from pytest_policyeval.base.errors import PolicyEvalError, choices
from pytest_policyeval.base.formatting import utf8_path
from pytest_policyeval.base.validation import seconds

from .task import MujocoTask

# The sensor ranks contacts by their whole force, so it takes several to be sure of the largest normal one.
_REDUCE_TO_LARGEST, _CONTACTS_READ = 2, 8


def compile_model(task: MujocoTask) -> Any:
    """A model of our own: the user's spec or model is left as it is."""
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
        read = mujoco.MjModel.from_binary_path if path.suffix == ".mjb" else mujoco.MjModel.from_xml_path
        model = read(utf8_path(path))
    else:
        raise PolicyEvalError(f"set {type(task).__name__}.model to a path, an MjSpec or an MjModel, not {source!r}.")
    if task.timestep is not None:
        model.opt.timestep = seconds(task.timestep, "timestep")
    return model


def with_contact_sensor(task: MujocoTask, model: Any) -> Any:
    """The task's model with a last sensor for the largest forces on its robot. Sensors do not change the physics."""
    bodies = [model.body(index).name for index in range(1, model.nbody)]
    if task.robot not in bodies:
        raise PolicyEvalError(
            f"robot is {task.robot!r}, which is not a body. The bodies: {choices(filter(None, bodies))}."
        )
    if isinstance(task.model, mujoco.MjModel) or str(task.model).endswith(".mjb"):
        raise PolicyEvalError(
            "robot needs a sensor, which a compiled model cannot be given. Set model to MJCF or an MjSpec."
        )
    spec = (
        task.model.copy() if isinstance(task.model, mujoco.MjSpec) else mujoco.MjSpec.from_file(utf8_path(task.model))
    )
    spec.add_sensor(
        type=mujoco.mjtSensor.mjSENS_CONTACT,
        objtype=mujoco.mjtObj.mjOBJ_XBODY,
        objname=task.robot,
        intprm=[1 << int(mujoco.mjtConDataField.mjCONDATA_FORCE), _REDUCE_TO_LARGEST, _CONTACTS_READ],
    )
    sensed = spec.compile()
    if sensed.opt.disableflags & int(mujoco.mjtDisableBit.mjDSBL_SENSOR):
        raise PolicyEvalError("robot needs a sensor, but the model switches sensors off. Switch them on.")
    sensed.opt.timestep = model.opt.timestep
    return sensed


def keyframe_index(model: Any, keyframe: str | int | None) -> int:
    """The keyframe's index, or -1 for none."""
    if keyframe is None:
        return -1
    names = [model.key(index).name for index in range(model.nkey)]
    if keyframe in names:
        return names.index(keyframe)
    if isinstance(keyframe, int) and 0 <= keyframe < model.nkey:
        return keyframe
    raise PolicyEvalError(f"the model has no keyframe {keyframe!r}. Its keyframes: {choices(names)}.")


class Place(NamedTuple):
    """A run of one field's flattened values. With no field, `value` is the same in every episode."""

    field: str | None
    start: int
    value: Any


class NamedViews:
    """Finds `joint("hinge").qpos` and the like in MuJoCo's own named views, once for each model."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._data = mujoco.MjData(model)
        self._known: dict[tuple[str, str | int, str], Place] = {}

    def find(self, kind: str, key: str | int, attribute: str) -> Place:
        place = self._known.get((kind, key, attribute))
        if place is None:
            place = self._known[kind, key, attribute] = self._search(kind, key, attribute)
        return place

    def _search(self, kind: str, key: str | int, attribute: str) -> Place:
        names: list[str] = []
        for owner, fields in ((self._data, DATA_FIELDS), (self._model, MODEL_FIELDS)):
            if not hasattr(owner, kind):
                continue
            view = getattr(owner, kind)(key)
            names += dir(view)
            if (kind, attribute) == ("actuator", "moment"):
                raise AttributeError("an actuator's moment is sparse. Read sim.actuator_moment and sim.moment_rowadr.")
            part = getattr(view, attribute, None)
            if isinstance(part, int | str) or (isinstance(part, np.ndarray) and not part.size):
                return Place(None, 0, part)
            if isinstance(part, np.ndarray):
                for field in fields:
                    whole = getattr(owner, field, None)
                    if isinstance(whole, np.ndarray) and 0 <= part.ctypes.data - whole.ctypes.data < whole.nbytes:
                        return Place(field, (part.ctypes.data - whole.ctypes.data) // whole.itemsize, part)
        raise AttributeError(f"a {kind} has no field {attribute!r}{did_you_mean(attribute, names)}")


def did_you_mean(name: str, names: list[str]) -> str:
    close = difflib.get_close_matches(name, sorted(set(names)))
    return f". Did you mean {' or '.join(close)}?" if close else "."
