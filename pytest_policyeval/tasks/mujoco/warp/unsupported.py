"""Refuses what MuJoCo Warp does not support.

Each case would otherwise silently give a wrong number.
"""

from collections.abc import Mapping
from typing import Any

import mujoco
import mujoco_warp as mjw
import numpy as np

from pytest_policyeval.arrays.trees import Array
from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.tasks.mujoco.fields import refuse_placing_by_model, shared_value

USE_THE_CPU = "leave out --policy-engine to run on the CPU engine"

_OVERFLOW = mjw.OverflowType
# MuJoCo also goes on from a solver that has used up its iterations, and a bad acceleration is a
# simulation problem.
NO_OVERFLOW = int(_OVERFLOW.ITERATIONS | _OVERFLOW.LS_ITERATIONS | _OVERFLOW.BADQACC)
# Warp's own 64 are too few for a fallen legged robot.
_CONSTRAINTS_PER_DOF = 8

# Warp leaves out the code for what a model does not use.
# Each key is a flag of Warp's model, and its fields are read only if that flag is set.
_SWITCHES = {
    "has_fluid": ("opt.wind", "opt.density", "opt.viscosity"),
    "flg_adhesion": ("geom_adhesion", "pair_adhesion"),
    "flg_surfacevel": ("geom_surfacevel",),
    "has_sensor_delay": ("sensor_delay",),
    "has_sensor_history": ("sensor_interval",),
}
_DISCRETE_SWITCHES = {
    "has_tendon_stiffness": ("tendon_stiffness", "tendon_stiffnesspoly"),
    "has_tendon_damping": ("tendon_damping", "tendon_dampingpoly"),
    "has_efm_actuator": ("actuator_gainprm", "actuator_biasprm"),
}
# An entry that is zero in the model is never read.
_NOT_FROM_ZERO = ("actuator_armature", "actuator_damping", "actuator_dampingpoly", "geom_fluid")


def put_model(model: Any) -> Any:
    """Return Warp's copy of the model."""
    if model.npluginstate:
        raise PolicyEvalError(f"MuJoCo Warp cannot run a plugin that has a state. Take it out, or {USE_THE_CPU}.")
    try:
        return mjw.put_model(model)
    except (NotImplementedError, ValueError) as error:
        raise PolicyEvalError(
            f"MuJoCo Warp cannot run this model: {str(error).rstrip('.')}. Change the model, or {USE_THE_CPU}."
        ) from None


def buffer_sizes(model: Any) -> dict[str, int]:
    """Return each episode's room for contacts and constraints, from the MJCF's size element or a guess."""
    guess = mjw.make_data(model)
    sizes = {
        "nconmax": guess.naconmax,
        "njmax": max(guess.njmax, _CONSTRAINTS_PER_DOF * model.nv),
    }
    for name in sizes:
        declared = getattr(model, name)
        if declared >= 0:
            # With no room at all, Warp would drop contacts or constraints and report no overflow.
            sizes[name] = max(1, declared)
    return sizes


def refuse_overflow(flags: int, sizes: Mapping[str, int]) -> None:
    """Raise if Warp dropped what did not fit a buffer.

    That is not the policy's fault, so no episode fails.
    """
    flags &= ~NO_OVERFLOW
    if not flags:
        return
    buffers = {
        "nconmax": ("contacts", _OVERFLOW.BROADPHASE | _OVERFLOW.NARROWPHASE | _OVERFLOW.CCD),
        "njmax": ("constraints", _OVERFLOW.NEFC | _OVERFLOW.NJMAX_NNZ),
    }
    full = {size: what for size, (what, bits) in buffers.items() if flags & bits}
    if full:
        lacked = " and ".join(f"{sizes[size]} {what}" for size, what in full.items())
        doubled = " ".join(f'{size}="{max(16, 2 * sizes[size])}"' for size in full)
        cause = f"room for {lacked} in each episode was too little"
        cure = f"Put <size {doubled}/> or more into the MJCF, in place of any memory attribute"
    elif flags & _OVERFLOW.CONTACT_MATCH:
        cause = "a contact sensor, or the one that robot adds, matched too many contacts"
        cure = 'Put <custom><numeric name="contact_sensor_maxmatch" data="256"/></custom> or more into the MJCF'
    else:
        cause = f"a buffer of fixed size overflowed ({_OVERFLOW(flags).name})"
        cure = f"Simplify the colliding geoms, or {USE_THE_CPU}"
    raise PolicyEvalError(f"MuJoCo Warp dropped part of the physics, so no result counts: {cause}. {cure}.")


def refuse_lost_writes(model: Any, warp_model: Any, parameters: Mapping[str, Array]) -> None:
    """Raise if Warp ignores a write.

    `parameters` has every row of the model fields that were written.
    """
    switches = dict(_SWITCHES)
    if model.opt.integrator == mujoco.mjtIntegrator.mjINT_DISCRETE:
        switches.update(_DISCRETE_SWITCHES)
    left_out: set[str] = set()
    for flag, names in switches.items():
        if not getattr(warp_model, flag):
            left_out.update(names)
    for name, values in parameters.items():
        shared = shared_value(model, name)
        changed = (values != shared).any(axis=0)
        if name in ("body_pos", "body_quat"):
            refuse_placing_by_model(model, name, np.flatnonzero(changed.any(axis=1)).tolist())
        switched_off = name in left_out and changed.any()
        changed_from_zero = name in _NOT_FROM_ZERO and changed[shared == 0].any()
        if switched_off or changed_from_zero:
            raise PolicyEvalError(
                f"MuJoCo Warp would ignore what the task wrote to {name}, because the model does not use it. "
                f"Give it a small value in the MJCF, or {USE_THE_CPU}."
            )
