"""Gives MuJoCo's fields as torch tensors over Warp's memory, and says how each is computed."""

import dataclasses
from collections.abc import Callable
from typing import Any

import mujoco
import mujoco_warp as mjw
import torch
import warp as wp

from pytest_policyeval.tasks.mujoco.fields import needs_no_solver

Work = Callable[[Any, Any], object]

_STATE = (
    *("time", "qpos", "qvel", "act", "history", "plastic", "qacc_warmstart", "ctrl", "qfrc_applied", "xfrc_applied"),
    *("eq_active", "mocap_pos", "mocap_quat", "userdata"),
)


def _state_flag(name: str) -> int:
    return int(getattr(mujoco.mjtState, f"mjSTATE_{name.removeprefix('qacc_').upper()}"))


#: The fields of the state, in the order of `mj_getState`.
STATE = sorted(_STATE, key=_state_flag)

#: The stages of the pipeline. Each computes all that the one before it does.
STAGES: tuple[Work, ...] = (mjw.fwd_kinematics, mjw.step1, mjw.forward)
POSES_STAGE, VELOCITY_STAGE, SOLVER_STAGE = range(3)
_POSES = ("xpos", "xquat", "xmat", "xi", "xanchor", "xaxis", "geom_x", "site_x", "cam_x", "light_x", "subtree_com")
#: No stage computes these fields unless a sensor needs them.
ON_DEMAND: dict[str, tuple[Work, ...]] = {
    **dict.fromkeys(("cacc", "cfrc_int", "cfrc_ext"), (mjw.rne_postconstraint,)),
    **dict.fromkeys(("subtree_linvel", "subtree_angmom"), (mjw.subtree_vel,)),
    "energy": (mjw.energy_pos, mjw.energy_vel),
}
#: Warp has no rotation matrices, so each is computed from these quaternions.
MATRICES = {"xmat": "xquat", "ximat": "xiquat", "geom_xmat": "geom_xquat", "site_xmat": "site_xquat"}
#: Warp has these, but as scratch space or with another meaning.
NOT_COMPARABLE = ("qfrc_inverse", "qLD", "qLU", "qH", "solver_", "efm_")

#: `set_const` derives these fields, for as many rows as each has.
CONSTANTS = (
    *("actuator_acc0", "body_invweight0", "body_subtreemass", "dof_invweight0", "dof_length", "eq_data", "wrap_prm"),
    *("cam_mat0", "cam_pos0", "cam_poscom0", "light_dir0", "light_pos0", "light_poscom0"),
    *("geom_aabb", "geom_fluid", "geom_rbound", "geom_size", "tendon_invweight0", "tendon_length0"),
)
#: The model fields that Warp can hold for each row.
BATCHED = frozenset(
    prefix + field.name
    for prefix, owner in (("", mjw.Model), ("opt.", mjw.Option))
    for field in dataclasses.fields(owner)
    if getattr(field.type, "shape", ())[:1] == ("*",)
)


def stage_for(name: str, model: Any, task_sensors: int) -> int:
    """Return the index of the first of `STAGES` that computes a data field."""
    if name.startswith(_POSES):
        return POSES_STAGE
    if needs_no_solver(name, model, task_sensors):
        return VELOCITY_STAGE
    return SOLVER_STAGE


def is_cosmetic(name: str) -> bool:
    """Return whether the physics never reads a model field, so that a plain tensor can hold it."""
    return name.endswith(("_rgba", "_user")) or name.startswith(("mat_", "light_", "key_", "numeric_", "tendon_width"))


def as_tensor(array: Any, shape: tuple[int, ...]) -> torch.Tensor:
    """Return a tensor over the Warp array's memory, with each row in MuJoCo's `shape`."""
    tensor: torch.Tensor = wp.to_torch(array)
    return tensor.view(len(tensor), *shape)


def set_constants(warp_model: Any, data: Any) -> None:
    """Derive the model's constants and the poses again, after a write to the model."""
    mjw.set_const(warp_model, data, restore=False)
    # Warp places the geoms that are welded to the world only once, unless it is told that none is.
    unwelded = dataclasses.replace(warp_model, body_weldid=wp.ones_like(warp_model.body_weldid))
    mjw.kinematics(unwelded, data)


def derived_tensors(warp_model: Any, data: Any) -> list[torch.Tensor]:
    """Return what `set_constants` writes, and no step computes again."""
    arrays = [*(getattr(warp_model, name) for name in CONSTANTS), data.geom_xpos, data.geom_xquat]
    return [wp.to_torch(array) for array in arrays if array.size]


def rotation_matrices(quaternions: torch.Tensor) -> torch.Tensor:
    """Return the nine entries of each quaternion's rotation matrix, row by row."""
    w, x, y, z = quaternions.unbind(-1)
    xx, yy, zz = x * x, y * y, z * z
    xy, xz, yz = x * y, x * z, y * z
    wx, wy, wz = w * x, w * y, w * z
    first_row = (0.5 - yy - zz, xy - wz, xz + wy)
    second_row = (xy + wz, 0.5 - xx - zz, yz - wx)
    third_row = (xz - wy, yz + wx, 0.5 - xx - yy)
    return 2 * torch.stack((*first_row, *second_row, *third_row), dim=-1)


class ContactCounter:
    """Computes each row's `ncon`. Warp keeps the contacts of all rows in one list."""

    def __init__(self, data: Any) -> None:
        self._total = wp.to_torch(data.nacon)
        self._rows = wp.to_torch(data.contact.worldid)
        self._kinds = wp.to_torch(data.contact.type)
        self._indices = torch.arange(data.naconmax, device=self._total.device)
        self._width = data.nworld

    def __call__(self) -> torch.Tensor:
        # The first bit marks the contacts that the solver sees. The others are there for distance
        # sensors.
        counted = (self._indices < self._total) & (self._kinds & 1).bool()
        counts = torch.zeros(self._width, dtype=torch.int32, device=counted.device)
        return counts.index_add_(0, self._rows * counted, counted.int())
