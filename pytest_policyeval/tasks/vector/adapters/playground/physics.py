"""Reads the physics in a state. MJX and Brax give no warning when it diverges."""

from importlib import import_module
from typing import Any

import numpy as np

from pytest_policyeval.arrays.trees import Array, Mask
from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.tasks.mujoco_common.health import LARGEST_SOUND_VALUE, complaint

# For each size in Playground's configs, the flags by which MuJoCo Warp says that it was too small.
_OVERFLOWS = {"naconmax": ("BROADPHASE", "NARROWPHASE"), "naccdmax": ("CCD",), "njmax": ("NEFC", "NJMAX_NNZ")}


def coordinates(state: Any) -> dict[str, Array]:
    """Return the joints' positions and velocities under MuJoCo's names, as far as the state has them."""
    if hasattr(state, "data"):
        physics, fields = state.data, {"qpos": "qpos", "qvel": "qvel"}
    else:
        physics, fields = state.pipeline_state, {"qpos": "q", "qvel": "qd"}
    return {name: np.asarray(getattr(physics, field)) for name, field in fields.items() if hasattr(physics, field)}


def problems(state: Any) -> dict[str, Mask]:
    """Return each warning that MuJoCo would have given, with a mask of the rows that it is about."""
    found: dict[str, Any] = {}
    for name, values in coordinates(state).items():
        # A NaN fails the comparison too.
        found[name] = ~(np.abs(values) <= LARGEST_SOUND_VALUE).all(axis=1)
    if (flagged := _flagged_rows(state, "BADQACC")) is not None:
        found["qacc"] = flagged
    return {complaint(f"mjWARN_BAD{name.upper()}"): rows for name, rows in found.items()}


def refuse_overflow(state: Any, rows: Mask) -> None:
    """Raise if MuJoCo Warp dropped contacts or constraints in these rows. That is not the policy's fault."""
    for size, flags in _OVERFLOWS.items():
        flagged = _flagged_rows(state, *flags)
        if flagged is not None and (flagged & rows).any():
            raise PolicyEvalError(
                f"MuJoCo Warp dropped part of the physics, so no result counts: {size} is too small. "
                f"Give a larger one in the environment's config, as with config_overrides={{{size!r}: N}}."
            )


def _flagged_rows(state: Any, *names: str) -> Mask | None:
    """Return the rows with any of these flags of MuJoCo Warp's, or None if the state has no flags."""
    implementation = getattr(getattr(state, "data", None), "_impl", None)
    flags = getattr(implementation, "overflow", None)
    if flags is None:
        return None
    known = import_module("mujoco.mjx.third_party.mujoco_warp").OverflowType
    bits = sum(int(getattr(known, name, 0)) for name in names)
    rows: Mask = (np.asarray(flags) & bits).reshape(len(flags), -1).any(axis=1)
    return rows
