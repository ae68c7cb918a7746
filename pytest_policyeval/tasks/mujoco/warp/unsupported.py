"""Where MuJoCo Warp stops short of MuJoCo. Each of these would otherwise give a wrong number without a word."""

from collections.abc import Mapping
from typing import Any

import mujoco
import mujoco_warp as mjw
import numpy as np

from pytest_policyeval.arrays.trees import Array
from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.tasks.mujoco.fields import refuse_placing_by_model, shared_value

USE_THE_CPU = "leave out --policy-engine to run on the CPU engine"

_FULL = mjw.OverflowType
# MuJoCo also goes on from a solver that has used up its iterations, and a bad acceleration is a simulation problem.
NO_OVERFLOW = int(_FULL.ITERATIONS | _FULL.LS_ITERATIONS | _FULL.BADQACC)
# Warp's own 64 are too few for a fallen legged robot.
_CONSTRAINTS_PER_DOF = 8

# Warp leaves out the code for what a model does not use. Flag of its model -> the fields that need it.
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
    if model.npluginstate:
        raise PolicyEvalError(f"MuJoCo Warp cannot run a plugin that has a state. Take it out, or {USE_THE_CPU}.")
    try:
        return mjw.put_model(model)
    except (NotImplementedError, ValueError) as error:
        raise PolicyEvalError(
            f"MuJoCo Warp cannot run this model: {str(error).rstrip('.')}. Change the model, or {USE_THE_CPU}."
        ) from None


def buffer_sizes(model: Any) -> dict[str, int]:
    """For each episode: those of the model's size element, or else a guess."""
    guess = mjw.make_data(model)
    # With no room at all, Warp would leave out contacts or constraints and report no overflow.
    return {
        "nconmax": max(1, model.nconmax) if model.nconmax >= 0 else guess.naconmax,
        "njmax": max(1, model.njmax) if model.njmax >= 0 else max(guess.njmax, _CONSTRAINTS_PER_DOF * model.nv),
    }


def refuse_overflow(flags: int, sizes: Mapping[str, int]) -> None:
    """Warp drops what does not fit. That is no fault of the policy's, so it is an error and not a failed episode."""
    flags &= ~NO_OVERFLOW
    if not flags:
        return
    buffers = {
        "nconmax": ("contacts", _FULL.BROADPHASE | _FULL.NARROWPHASE | _FULL.CCD),
        "njmax": ("constraints", _FULL.NEFC | _FULL.NJMAX_NNZ),
    }
    full = {size: what for size, (what, bits) in buffers.items() if flags & bits}
    if full:
        lacked = " and ".join(f"{sizes[size]} {what}" for size, what in full.items())
        doubled = " ".join(f'{size}="{max(16, 2 * sizes[size])}"' for size in full)
        cause = f"room for {lacked} in each episode was too little"
        cure = f"Put <size {doubled}/> or more into the MJCF, in place of any memory attribute"
    elif flags & _FULL.CONTACT_MATCH:
        cause = "a contact sensor, or the one that robot adds, matched too many contacts"
        cure = 'Put <custom><numeric name="contact_sensor_maxmatch" data="256"/></custom> or more into the MJCF'
    else:
        cause = f"a buffer of fixed size overflowed ({_FULL(flags).name})"
        cure = f"Simplify the colliding geoms, or {USE_THE_CPU}"
    raise PolicyEvalError(f"MuJoCo Warp dropped part of the physics, so no result counts: {cause}. {cure}.")


def refuse_lost_writes(model: Any, warp_model: Any, parameters: Mapping[str, Array]) -> None:
    """`parameters` has every row of the model fields that the task wrote."""
    discrete = model.opt.integrator == mujoco.mjtIntegrator.mjINT_DISCRETE
    switches = _SWITCHES | _DISCRETE_SWITCHES if discrete else _SWITCHES
    left_out = {name for flag, names in switches.items() if not getattr(warp_model, flag) for name in names}
    for name, values in parameters.items():
        shared = shared_value(model, name)
        changed = (values != shared).any(axis=0)
        if name in ("body_pos", "body_quat"):
            refuse_placing_by_model(model, name, np.flatnonzero(changed.any(axis=1)).tolist())
        if (name in left_out and changed.any()) or (name in _NOT_FROM_ZERO and changed[shared == 0].any()):
            raise PolicyEvalError(
                f"MuJoCo Warp would ignore what the task wrote to {name}, because the model does not use it. "
                f"Give it a small value in the MJCF, or {USE_THE_CPU}."
            )
