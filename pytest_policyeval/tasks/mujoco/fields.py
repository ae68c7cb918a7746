"""A batch's fields and rows in MuJoCo's own terms, which hold on any engine."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import mujoco
import numpy as np

from pytest_policyeval.arrays.trees import Array
from pytest_policyeval.base.errors import PolicyEvalError

# Fields that follow from positions and velocities alone.
_KINEMATIC = (
    *("xpos", "xquat", "xmat", "xipos", "xiquat", "ximat", "xanchor", "xaxis", "geom_x", "site_x", "cam_x", "light_x"),
    *("subtree_", "cvel", "cdof", "cinert", "qfrc_bias", "qfrc_passive", "ncon"),
    *("ten_length", "ten_velocity", "actuator_length", "actuator_velocity"),
)


def needs_no_solver(name: str, model: Any, own_sensors: int) -> bool:
    """Whether a data field can be computed without the constraint solver, which takes most of a step's time."""
    if name == "sensordata":
        return int(mujoco.mjtStage.mjSTAGE_ACC) not in model.sensor_needstage[:own_sensors]
    return name.startswith(_KINEMATIC)


def control_range(model: Any) -> tuple[Array, Array]:
    clamps = not model.opt.disableflags & int(mujoco.mjtDisableBit.mjDSBL_CLAMPCTRL)
    limited, (low, high) = model.actuator_ctrllimited.astype(bool) & clamps, model.actuator_ctrlrange.T
    return np.where(limited, low, -np.inf), np.where(limited, high, np.inf)


def shared_value(model: Any, name: str) -> Array:
    """A model field as every episode starts with it."""
    return np.asarray(getattr(model.opt, name[4:]) if name.startswith("opt.") else getattr(model, name))


def is_fixed(model: Any, name: str) -> bool:
    """Whether a model field must be the same in every episode."""
    if name == "bvh_aabb":
        raise PolicyEvalError("bvh_aabb follows from the geoms. Write their sizes and positions instead.")
    whole = shared_value(model, name).dtype.kind in "iu"
    return name == "opt.timestep" or (whole and name.endswith(("adr", "num", "id", "type")) and "contype" not in name)


def compute_energy(model: Any, data: Any) -> None:
    mujoco.mj_energyPos(model, data)
    mujoco.mj_energyVel(model, data)


def computed_row(model: Any, state: Array, parameters: Mapping[str, Array]) -> tuple[Any, Any]:
    """One row's model, and an `MjData` with every field computed."""
    own = copy.copy(model) if parameters else model
    for name, value in parameters.items():
        owner, attribute = (own.opt, name[4:]) if name.startswith("opt.") else (own, name)
        setattr(owner, attribute, value)
    data = mujoco.MjData(own)
    if any(not np.array_equal(value, shared_value(model, name)) for name, value in parameters.items()):
        mujoco.mj_setConst(own, data)
    mujoco.mj_setState(own, data, state, mujoco.mjtState.mjSTATE_INTEGRATION)
    mujoco.mj_forward(own, data)
    for compute in (mujoco.mj_rnePostConstraint, mujoco.mj_subtreeVel, compute_energy):
        compute(own, data)
    return own, data


def ended_row(model: Any, state: Array, parameters: Mapping[str, Array]) -> Any:
    """Return one row's `MjData` for a rule. It has a model of its own, which the rule can reach as `data.model`."""
    # With parameters, computed_row copies the model itself.
    return computed_row(model if parameters else copy.copy(model), state, parameters)[1]


def state_bytes(model: Any, state: Array, parameters: Mapping[str, Array], row: int) -> bytes:
    """The row's state, and the model fields in which it differs from the task's model."""
    own = [
        values[row].tobytes()
        for name, values in sorted(parameters.items())
        if not np.array_equal(values[row], shared_value(model, name))
    ]
    return b"".join([state[row].tobytes(), *own])


def varied_entries(model: Any, parameters: Mapping[str, Array]) -> dict[str, Array]:
    return {
        f"{name}{[int(index) for index in place] or ''}": values[(slice(None), *place)]
        for name, values in parameters.items()
        for place in np.argwhere((values != shared_value(model, name)).any(axis=0))
    }


def refuse_placing_by_model(model: Any, name: str, bodies: Iterable[int]) -> None:
    """Mocap and free bodies take their place from the state, so writing body_pos or body_quat would change nothing."""
    for body in bodies:
        mocap = model.body_mocapid[body] >= 0
        if mocap or int(mujoco.mjtJoint.mjJNT_FREE) in model.jnt_type[model.jnt_bodyid == body]:
            where = f"sim.mocap_{name[5:]}[:, {model.body_mocapid[body]}]" if mocap else "its free joint's qpos"
            raise PolicyEvalError(f"writing {name} does not move the body {model.body(body).name!r}. Write {where}.")
