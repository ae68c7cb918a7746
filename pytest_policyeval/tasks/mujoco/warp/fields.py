"""MuJoCo's fields as torch tensors over Warp's memory, and what must be computed for each."""

import dataclasses
from collections.abc import Callable
from typing import Any

import mujoco
import mujoco_warp as mjw
import numpy as np
import torch
import warp as wp

from pytest_policyeval.tasks.mujoco.fields import needs_no_solver

Work = Callable[[Any, Any], object]

_STATE = (
    *("time", "qpos", "qvel", "act", "history", "plastic", "qacc_warmstart", "ctrl", "qfrc_applied", "xfrc_applied"),
    *("eq_active", "mocap_pos", "mocap_quat", "userdata"),
)
#: In the order of `mj_getState`.
STATE = sorted(_STATE, key=lambda name: int(getattr(mujoco.mjtState, f"mjSTATE_{name.removeprefix('qacc_').upper()}")))

#: Each computes all that the one before does.
STAGES: tuple[Work, ...] = (mjw.fwd_kinematics, mjw.step1, mjw.forward)
_POSES = ("xpos", "xquat", "xmat", "xi", "xanchor", "xaxis", "geom_x", "site_x", "cam_x", "light_x", "subtree_com")
#: What no stage computes unless a sensor asks for it.
ON_DEMAND: dict[str, tuple[Work, ...]] = {
    **dict.fromkeys(("cacc", "cfrc_int", "cfrc_ext"), (mjw.rne_postconstraint,)),
    **dict.fromkeys(("subtree_linvel", "subtree_angmom"), (mjw.subtree_vel,)),
    "energy": (mjw.energy_pos, mjw.energy_vel),
}
#: Warp keeps only the quaternions.
MATRICES = {"xmat": "xquat", "ximat": "xiquat", "geom_xmat": "geom_xquat", "site_xmat": "site_xquat"}
#: Warp has these, but as scratch space or with another meaning.
NOT_COMPARABLE = ("qfrc_inverse", "qLD", "qLU", "qH", "solver_", "efm_")

#: What `set_const` derives. It does so for as many rows as each has.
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


def stage_for(name: str, model: Any, own_sensors: int) -> int:
    """An index into `STAGES`."""
    if name.startswith(_POSES):
        return 0
    return 1 if needs_no_solver(name, model, own_sensors) else 2


def is_cosmetic(name: str) -> bool:
    """Physics never reads it, so a tensor of our own can hold it for the task and for pictures."""
    return name.endswith(("_rgba", "_user")) or name.startswith(("mat_", "light_", "key_", "numeric_", "tendon_width"))


def as_tensor(array: Any, shape: tuple[int, ...]) -> torch.Tensor:
    """Over the array's memory, with each row in MuJoCo's shape."""
    tensor: torch.Tensor = wp.to_torch(array)
    return tensor.view(len(tensor), *shape)


def widen(warp_model: Any, name: str, width: int) -> Any:
    """The array of a model field, replaced by one with a row for each episode if it is not that yet."""
    owner, attribute = (warp_model.opt, name[4:]) if name.startswith("opt.") else (warp_model, name)
    array = getattr(owner, attribute)
    if array.size and array.shape[0] != width:
        array = wp.array(np.repeat(array.numpy(), width, axis=0), dtype=array.dtype)
        setattr(owner, attribute, array)
    return array


def set_constants(warp_model: Any, data: Any) -> None:
    mjw.set_const(warp_model, data, restore=False)
    # Warp places the geoms that are welded to the world only once, unless it is told that none is.
    loose = dataclasses.replace(warp_model, body_weldid=wp.ones_like(warp_model.body_weldid))
    mjw.kinematics(loose, data)


def rotation_matrices(quaternions: torch.Tensor) -> torch.Tensor:
    w, x, y, z = quaternions.unbind(-1)
    xx, yy, zz, xy, xz, yz, wx, wy, wz = x * x, y * y, z * z, x * y, x * z, y * z, w * x, w * y, w * z
    halves = (0.5 - yy - zz, xy - wz, xz + wy, xy + wz, 0.5 - xx - zz, yz - wx, xz - wy, yz + wx, 0.5 - xx - yy)
    return 2 * torch.stack(halves, dim=-1)


class ContactCounter:
    """`ncon`. Warp keeps the contacts of all rows in one list."""

    def __init__(self, data: Any) -> None:
        self._total, self._rows, self._kinds = map(wp.to_torch, (data.nacon, data.contact.worldid, data.contact.type))
        self._places = torch.arange(data.naconmax, device=self._total.device)
        self._width = data.nworld

    def __call__(self) -> torch.Tensor:
        # The first bit marks the contacts that the solver sees. The others are there for distance sensors.
        counted = (self._places < self._total) & (self._kinds & 1).bool()
        counts = torch.zeros(self._width, dtype=torch.int32, device=counted.device)
        return counts.index_add_(0, self._rows * counted, counted.int())
