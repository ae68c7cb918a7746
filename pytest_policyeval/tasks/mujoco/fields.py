"""Functions of MuJoCo's fields that every engine uses.

Throughout, `parameters` maps the name of a model field to the values that the task gave it.
"""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import mujoco
import numpy as np

from pytest_policyeval.arrays.trees import Array
from pytest_policyeval.base.errors import PolicyEvalError

# Prefixes of the fields that follow from positions and velocities alone.
_KINEMATIC = (
    *("xpos", "xquat", "xmat", "xipos", "xiquat", "ximat", "xanchor", "xaxis", "geom_x", "site_x", "cam_x", "light_x"),
    *("subtree_", "cvel", "cdof", "cinert", "qfrc_bias", "qfrc_passive", "ncon"),
    *("ten_length", "ten_velocity", "actuator_length", "actuator_velocity"),
)


def needs_no_solver(name: str, model: Any, task_sensors: int) -> bool:
    """Return whether a data field can be computed without the constraint solver, which is most of a step."""
    if name == "sensordata":
        return int(mujoco.mjtStage.mjSTAGE_ACC) not in model.sensor_needstage[:task_sensors]
    return name.startswith(_KINEMATIC)


def normal_force_readings(model: Any, sensor: int) -> slice:
    """Return where a contact sensor's normal forces are in `sensordata`."""
    start = int(model.sensor_adr[sensor])
    # The sensor gives three numbers for each contact, and the first is the normal force.
    return slice(start, start + int(model.sensor_dim[sensor]), 3)


def clamps_controls(model: Any) -> bool:
    """Return whether MuJoCo clamps the controls that have a range."""
    return not model.opt.disableflags & int(mujoco.mjtDisableBit.mjDSBL_CLAMPCTRL)


def control_range(model: Any) -> tuple[Array, Array]:
    """Return the lowest and highest value of each control.

    They are infinite if MuJoCo does not clamp it.
    """
    limited = model.actuator_ctrllimited.astype(bool) & clamps_controls(model)
    low, high = model.actuator_ctrlrange.T
    return np.where(limited, low, -np.inf), np.where(limited, high, np.inf)


def field_owner(model: Any, name: str) -> tuple[Any, str]:
    """Return the object that holds a model field, such as `opt.gravity`, and the field's name on it."""
    if name.startswith("opt."):
        return model.opt, name.removeprefix("opt.")
    return model, name


def shared_value(model: Any, name: str) -> Array:
    """Return the value of a model field that every episode starts with."""
    owner, attribute = field_owner(model, name)
    return np.asarray(getattr(owner, attribute))


def is_fixed(model: Any, name: str) -> bool:
    """Return whether a model field must be the same in every episode."""
    if name == "bvh_aabb":
        raise PolicyEvalError("bvh_aabb follows from the geoms. Write their sizes and positions instead.")
    if name == "opt.timestep":
        return True
    # Addresses, counts, ids and types are the model's structure. A contype is only a bit mask.
    is_integer = shared_value(model, name).dtype.kind in "iu"
    return is_integer and name.endswith(("adr", "num", "id", "type")) and "contype" not in name


def compute_energy(model: Any, data: Any) -> None:
    """Compute the potential and the kinetic energy."""
    mujoco.mj_energyPos(model, data)
    mujoco.mj_energyVel(model, data)


def computed_row(model: Any, state: Array, parameters: Mapping[str, Array]) -> tuple[Any, Any]:
    """Return one row's `MjModel`, and an `MjData` with every field computed."""
    row_model = model
    if parameters:
        row_model = copy.copy(model)
    for name, value in parameters.items():
        owner, attribute = field_owner(row_model, name)
        setattr(owner, attribute, value)
    data = mujoco.MjData(row_model)
    if any(not np.array_equal(value, shared_value(model, name)) for name, value in parameters.items()):
        mujoco.mj_setConst(row_model, data)
    mujoco.mj_setState(row_model, data, state, mujoco.mjtState.mjSTATE_INTEGRATION)
    mujoco.mj_forward(row_model, data)
    for compute in (mujoco.mj_rnePostConstraint, mujoco.mj_subtreeVel, compute_energy):
        compute(row_model, data)
    return row_model, data


def ended_row(model: Any, state: Array, parameters: Mapping[str, Array]) -> Any:
    """Return one row's `MjData` for a rule.

    It has a model of its own, which the rule can reach as `data.model`.
    """
    # With parameters, computed_row copies the model itself.
    if not parameters:
        model = copy.copy(model)
    _, data = computed_row(model, state, parameters)
    return data


def state_bytes(model: Any, state: Array, parameters: Mapping[str, Array], row: int) -> bytes:
    """Return the row's state, and the model fields in which it differs from the task's model."""
    parts = [state[row].tobytes()]
    for name, values in sorted(parameters.items()):
        if not np.array_equal(values[row], shared_value(model, name)):
            parts.append(values[row].tobytes())
    return b"".join(parts)


def varied_entries(model: Any, parameters: Mapping[str, Array]) -> dict[str, Array]:
    """Return each entry that differs from the model's, such as `body_mass[2]`, with every row's value."""
    entries = {}
    for name, values in parameters.items():
        differs = (values != shared_value(model, name)).any(axis=0)
        for index in np.argwhere(differs).tolist():
            # A scalar field has an empty index.
            label = f"{name}{index or ''}"
            every_row: Any = (slice(None), *index)
            entries[label] = values[every_row]
    return entries


def refuse_placing_by_model(model: Any, name: str, bodies: Iterable[int]) -> None:
    """Raise if `name`, which is body_pos or body_quat, was written for a mocap body or a free body.

    Those take their pose from the state, so the write would change nothing.
    """
    for body in bodies:
        mocap_id = model.body_mocapid[body]
        if mocap_id >= 0:
            instead = f"sim.mocap_{name.removeprefix('body_')}[:, {mocap_id}]"
        elif int(mujoco.mjtJoint.mjJNT_FREE) in model.jnt_type[model.jnt_bodyid == body]:
            instead = "its free joint's qpos"
        else:
            continue
        raise PolicyEvalError(f"writing {name} does not move the body {model.body(body).name!r}. Write {instead}.")
