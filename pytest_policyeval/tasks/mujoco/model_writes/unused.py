"""Finds writes to fields that MuJoCo derives, or that the model does not use."""

from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import mujoco
import numpy as np

from pytest_policyeval.schema.setup import Notice

from .written import WrittenModel, ignored_write

#: What `mj_setConst` computes, and so overwrites, after every write to the model.
DERIVED = (
    *("actuator_acc0", "actuator_length0", "body_invweight0", "body_margin", "body_subtreemass"),
    *("dof_M0", "dof_invweight0", "dof_length", "geom_aabb", "geom_rbound", "tendon_invweight0", "tendon_length0"),
    *("cam_mat0", "cam_pos0", "cam_poscom0", "light_dir0", "light_pos0", "light_poscom0"),
)
# The kind of object that the fields with each prefix describe.
_KINDS = {
    "jnt": "joint",
    "body": "body",
    "actuator": "actuator",
    "tendon": "tendon",
    "geom": "geom",
    "sensor": "sensor",
}


class _UnusedWhen(NamedTuple):
    """A state of the model in which some fields are not read."""

    fields: tuple[str, ...]
    # Returns booleans that broadcast to (episodes, objects).
    holds: Callable[[WrittenModel], Any]
    cause: str
    cure: str


def _switch(field: str, switch: str, cure: str) -> _UnusedWhen:
    return _UnusedWhen((field,), lambda written: written.after(switch) == 0, f"its {switch} is off", cure)


def _limit(field: str, switch: str) -> _UnusedWhen:
    return _switch(field, switch, f"Give it a range in the model, or also set sim.{switch}")


def _disabled(flag: str, *fields: str) -> _UnusedWhen:
    bit = int(getattr(mujoco.mjtDisableBit, f"mjDSBL_{flag.upper()}"))
    return _UnusedWhen(
        fields,
        lambda written: (written.after("opt.disableflags")[:, None] & bit) != 0,
        f"the model's {flag} flag is disabled",
        "Enable it",
    )


def _overrides_contacts(written: WrittenModel) -> Any:
    return (written.after("opt.enableflags")[:, None] & int(mujoco.mjtEnableBit.mjENBL_OVERRIDE)) != 0


def _is_in_a_vacuum(written: WrittenModel) -> Any:
    return ((written.after("opt.density") == 0) & (written.after("opt.viscosity") == 0))[:, None]


def _has_a_fixed_shape(written: WrittenModel) -> Any:
    return np.isin(written.model.geom_type, [int(mujoco.mjtGeom.mjGEOM_MESH), int(mujoco.mjtGeom.mjGEOM_HFIELD)])


def _moves_no_mass(written: WrittenModel) -> Any:
    """Return whether only immovable bodies changed.

    Scaling every mass includes those, and is harmless.
    """
    model = written.model
    changed = written.changed("body_mass") | written.changed("body_inertia")
    return not (changed & (model.body_dofnum[model.body_weldid] > 0)).any()


_CASES = (
    _limit("jnt_range", "jnt_limited"),
    _limit("jnt_actfrcrange", "jnt_actfrclimited"),
    _limit("tendon_range", "tendon_limited"),
    _limit("tendon_actfrcrange", "tendon_actfrclimited"),
    _limit("actuator_ctrlrange", "actuator_ctrllimited"),
    _limit("actuator_forcerange", "actuator_forcelimited"),
    _limit("actuator_actrange", "actuator_actlimited"),
    _switch("actuator_biasprm", "actuator_biastype", 'Use a position actuator, or set biastype="affine"'),
    _switch("actuator_dynprm", "actuator_dyntype", "Give it a dyntype in the model"),
    _disabled("gravity", "opt.gravity", "body_gravcomp"),
    _disabled("frictionloss", "dof_frictionloss", "tendon_frictionloss"),
    _disabled("limit", "jnt_range", "tendon_range"),
    _disabled("spring", "jnt_stiffness", "tendon_stiffness"),
    _disabled("damper", "dof_damping", "tendon_damping"),
    _disabled("contact", "geom_friction", "pair_friction"),
    _UnusedWhen(
        ("geom_friction", "geom_solref", "geom_solimp", "geom_margin", "pair_friction"),
        _overrides_contacts,
        "the model's override flag gives every contact the values in sim.opt",
        "Write those, such as sim.opt.o_friction",
    ),
    _UnusedWhen(
        ("opt.o_friction", "opt.o_solref", "opt.o_solimp", "opt.o_margin"),
        lambda written: ~_overrides_contacts(written),
        "the model's override flag is disabled",
        "Enable it",
    ),
    _UnusedWhen(
        ("opt.wind",),
        _is_in_a_vacuum,
        "the medium has neither density nor viscosity",
        "Also set sim.opt.density, which is 1.2 for air",
    ),
    _UnusedWhen(
        ("geom_size",),
        _has_a_fixed_shape,
        "a mesh or a height field takes its shape from its asset",
        "Scale the asset in the model, or use a primitive shape",
    ),
    _UnusedWhen(
        ("body_mass", "body_inertia"), _moves_no_mass, "the body is fixed or a mocap body", "Give the body a joint"
    ),
    _UnusedWhen(("sensor_noise",), lambda written: True, "MuJoCo adds no noise to sensors", "Add it in observe"),
    _UnusedWhen(
        ("eq_active0", "key_qpos", "key_qvel", "key_ctrl"),
        lambda written: True,
        "MuJoCo reads it only to start an episode, before the task's reset",
        "Write the state instead: sim.eq_active, sim.qpos, sim.qvel or sim.ctrl",
    ),
)


def unused_field_writes(written: WrittenModel) -> Iterator[Notice]:
    """Yield a notice for each field that was written where the model does not read it."""
    for case in _CASES:
        for field in filter(written.is_changed, case.fields):
            objects = np.flatnonzero((written.changed(field) & case.holds(written)).any(axis=0))
            if not len(objects):
                continue
            what = field
            if kind := _KINDS.get(field.partition("_")[0]):
                what += f" of {written.label(kind, int(objects[0]))}"
            yield ignored_write(what, case.cause, case.cure)


def derived_field_writes(written_fields: Collection[str]) -> Iterator[Notice]:
    """Yield a notice for each derived field among those that the task wrote."""
    for field in DERIVED:
        if field in written_fields:
            cure = "Write those instead, such as body_mass or geom_size"
            yield ignored_write(field, "MuJoCo computes it again from other fields", cure)
