"""Reads and sets the pose of a MuJoCo scene, and names the quantities that an episode starts with."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import mujoco
import numpy as np

from pytest_policyeval.arrays.trees import Array
from pytest_policyeval.base.errors import PolicyEvalError, choices
from pytest_policyeval.schema.diagnostics import Quantity


def _fields(model: Any, data: Any) -> list[Array]:
    """Return the arrays that make up a pose.

    Tasks move goals by writing to the model, so that counts.
    """
    return [data.qpos, data.mocap_pos, data.mocap_quat, model.body_pos, model.body_quat]


def read_pose(model: Any, data: Any) -> Array:
    """Return the position and orientation of everything in the scene, as one vector."""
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
    """Return the named positions and then the named velocities, each with a value for every row."""
    positions: dict[Quantity, Array] = {}
    velocities = {}
    for index in range(model.njnt):
        joint = model.joint(index)
        kind = mujoco.mjtJoint(joint.type[0])
        address = joint.qposadr[0]
        if kind == mujoco.mjtJoint.mjJNT_FREE:
            positions.update(_coordinates(model, joint.bodyid[0], qpos[:, address : address + 3]))
        elif kind != mujoco.mjtJoint.mjJNT_BALL:
            name = f"joint {joint.name or joint.id}"
            unit = "m" if kind == mujoco.mjtJoint.mjJNT_SLIDE else "rad"
            positions[Quantity(name, unit)] = qpos[:, address]
            velocities[Quantity(f"the velocity of {name}", f"{unit}/s")] = qvel[:, joint.dofadr[0]]
    for body in np.flatnonzero(model.body_mocapid >= 0).tolist():
        positions.update(_coordinates(model, body, mocap_pos[:, model.body_mocapid[body]]))
    return positions | velocities


def _coordinates(model: Any, body: int, positions: Array) -> Iterator[tuple[Quantity, Array]]:
    for index, axis in enumerate("xyz"):
        yield Quantity(f"the {axis} of body {model.body(body).name or body}", "m"), positions[:, index]


class TrackedPoint(NamedTuple):
    """The site or body whose motion is measured."""

    # "site" or "body".
    kind: str
    id: int


def tracked_point(model: Any, name: str) -> TrackedPoint:
    """Find the site or body with this name. If there are both, it is the site."""
    known = {}
    for index in range(model.nbody):
        known[model.body(index).name] = TrackedPoint("body", index)
    for index in range(model.nsite):
        known[model.site(index).name] = TrackedPoint("site", index)
    known.pop("", None)
    if name not in known:
        raise PolicyEvalError(f"tracked is {name!r}, which is no site or body. There are: {choices(known)}.")
    return known[name]
