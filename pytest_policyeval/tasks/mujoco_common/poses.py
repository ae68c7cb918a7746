"""Where everything in a MuJoCo scene is, as one vector, and how episodes start, by name."""

from collections.abc import Iterator
from typing import Any

import mujoco
import numpy as np

from pytest_policyeval.arrays.trees import Array
from pytest_policyeval.base.errors import PolicyEvalError, choices
from pytest_policyeval.schema.diagnostics import Quantity


def _fields(model: Any, data: Any) -> list[Array]:
    """Tasks move goals and obstacles by writing to the model, so that is part of a pose."""
    return [data.qpos, data.mocap_pos, data.mocap_quat, model.body_pos, model.body_quat]


def read_pose(model: Any, data: Any) -> Array:
    return np.concatenate([field.ravel() for field in _fields(model, data)])


def apply_pose(model: Any, data: Any, pose: Array) -> None:
    """Set a pose, and compute what is needed to draw it."""
    start = 0
    for field in _fields(model, data):
        field[...] = pose[start : start + field.size].reshape(field.shape)
        start += field.size
    for compute in (mujoco.mj_kinematics, mujoco.mj_comPos, mujoco.mj_camlight, mujoco.mj_flex, mujoco.mj_tendon):
        compute(model, data)


def named_state(model: Any, qpos: Array, qvel: Array, mocap_pos: Array) -> dict[Quantity, Array]:
    """A value for each row: positions first, then velocities."""
    positions: dict[Quantity, Array] = {}
    velocities = {}
    for joint in map(model.joint, range(model.njnt)):
        kind, at, dof = mujoco.mjtJoint(joint.type[0]), joint.qposadr[0], joint.dofadr[0]
        if kind == mujoco.mjtJoint.mjJNT_FREE:
            positions |= dict(_coordinates(model, joint.bodyid[0], qpos[:, at : at + 3]))
        elif kind != mujoco.mjtJoint.mjJNT_BALL:
            name, unit = f"joint {joint.name or joint.id}", "m" if kind == mujoco.mjtJoint.mjJNT_SLIDE else "rad"
            positions[Quantity(name, unit)] = qpos[:, at]
            velocities[Quantity(f"the velocity of {name}", f"{unit}/s")] = qvel[:, dof]
    for body in np.flatnonzero(model.body_mocapid >= 0).tolist():
        positions |= dict(_coordinates(model, body, mocap_pos[:, model.body_mocapid[body]]))
    return positions | velocities


def _coordinates(model: Any, body: int, positions: Array) -> Iterator[tuple[Quantity, Array]]:
    for index, axis in enumerate("xyz"):
        yield Quantity(f"the {axis} of body {model.body(body).name or body}", "m"), positions[:, index]


def tracked_point(model: Any, name: str) -> tuple[str, int]:
    """("site" or "body", its index)."""
    known = {
        getattr(model, kind)(index).name: (kind, index)
        for kind, count in (("body", model.nbody), ("site", model.nsite))
        for index in range(count)
    }
    if not name or name not in known:
        raise PolicyEvalError(
            f"tracked is {name!r}, which is no site or body. There are: {choices(filter(None, known))}."
        )
    return known[name]
