"""Reads MuJoCo's warnings, and hashes its models.

MuJoCo resets a diverged state without raising, so a warning is the only sign of one.
"""

import hashlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from pytest_policyeval.arrays.trees import Array

#: MuJoCo's mjMAXVAL. It takes a state with a larger number for diverged.
LARGEST_SOUND_VALUE = 1e10

_MEANINGS = {
    "mjWARN_INERTIA": "a singular inertia matrix",
    "mjWARN_CONTACTFULL": "too many contacts for the model's memory",
    "mjWARN_CNSTRFULL": "too many constraints for the model's memory",
    "mjWARN_BADQPOS": "a huge or non-finite position",
    "mjWARN_BADQVEL": "a huge or non-finite velocity",
    "mjWARN_BADQACC": "a huge or non-finite acceleration",
    "mjWARN_BADCTRL": "a huge or non-finite control",
}


def warning_text(counts: Array) -> str:
    """Describe one simulation's warning counters, of which some are not zero."""
    import mujoco

    names = [mujoco.mjtWarning(int(kind)).name for kind in np.flatnonzero(counts)]
    return complaint(*names)


def complaint(*warnings: str) -> str:
    """Return the text of a simulation problem, from the names of its warnings in `mjtWarning`."""
    meanings = [_MEANINGS.get(name, name) for name in warnings]
    return "MuJoCo met " + " and ".join(meanings)


def model_sha256(model: Any) -> str:
    """Return a hash of everything in a compiled model."""
    import mujoco

    buffer = np.zeros(mujoco.mj_sizeModel(model), np.uint8)
    mujoco.mj_saveModel(model, None, buffer)
    return hashlib.sha256(buffer.data).hexdigest()


@contextmanager
def no_log_file() -> Iterator[None]:
    """Keep MuJoCo from writing MUJOCO_LOG.TXT into the working directory."""
    mujoco = sys.modules.get("mujoco")
    if mujoco is None:
        yield
    elif hasattr(mujoco, "MjLogConfig"):
        before = mujoco.MjLogConfig.get()
        quiet = mujoco.MjLogConfig.get()
        quiet.logto_file = False
        quiet.set()
        try:
            yield
        finally:
            before.set()
    else:
        # Older versions write the log file only while there is no warning handler.
        handler = mujoco.get_mju_user_warning()
        mujoco.set_mju_user_warning(handler or (lambda text: print(f"WARNING: {text}", file=sys.stderr)))
        try:
            yield
        finally:
            mujoco.set_mju_user_warning(handler)
