"""Estimates the memory that a model takes on a GPU, and chooses what fits."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mujoco
import mujoco_warp as mjw
import numpy as np
import torch

from pytest_policyeval.base.errors import FULL_GPU_CURE, PolicyEvalError
from pytest_policyeval.base.validation import MAX_TRACE_BYTES

from .runtime import building_on
from .unsupported import buffer_sizes, put_model
from .worlds import arrays_in

# The usual width for training on one GPU.
_WIDEST = 4_096
# The rest is for the policies, the traces and other processes.
_SHARE_FOR_PHYSICS = 0.5
# Each captured graph has working memory of its own, beside the arrays that stay.
_TIMES_DATA = 6
# Each contact may need this much working memory, unless all geoms are of these simple types.
_CONVEX_CONTACT_BYTES = 7 * 1_024
_SIMPLE_GEOMS = (mujoco.mjtGeom.mjGEOM_PLANE, mujoco.mjtGeom.mjGEOM_SPHERE, mujoco.mjtGeom.mjGEOM_CAPSULE)
# In deterministic mode, each graph keeps every term of a sum with a key, and again while it sorts them.
_BYTES_PER_TERM = 96
# The traces that one step of one episode is expected to keep, at most.
_TRACE_BYTES = 1_024
_NO_ROOM = re.compile(r"Failed to allocate|out of memory|Unable to allocate|atomic-update slots")
_GIB = 2**30


class Footprint:
    """What one model needs of a device. Making this refuses a model that Warp does not support.

    Args:
        model: the `MjModel`.
        deterministic: "on", "off", or "auto" for on unless that is costly.
    """

    def __init__(self, model: Any, deterministic: str) -> None:
        with building_on(torch.device("cpu")):
            warp_model = put_model(model)
            #: Each row's `nconmax` and `njmax`.
            self.sizes = buffer_sizes(model)
            one, two = (_bytes_of(mjw.make_data(model, nworld=rows, **self.sizes)) for rows in (1, 2))
        #: Whether Warp adds numbers up in a fixed order.
        self.deterministic = deterministic == "on" or (deterministic == "auto" and not warp_model.is_sparse)
        self._physics_bytes = _TIMES_DATA * (two - one)
        if not np.isin(model.geom_type, [int(kind) for kind in _SIMPLE_GEOMS]).all():
            self._physics_bytes += _CONVEX_CONTACT_BYTES * self.sizes["nconmax"]
        self._sorting_bytes = 0
        if self.deterministic:
            self._sorting_bytes = _BYTES_PER_TERM * self.sizes["njmax"] * _terms_per_constraint(warp_model)

    @property
    def row_bytes(self) -> int:
        """An estimate of the memory that one row takes on a GPU."""
        return self._physics_bytes + self._sorting_bytes

    def widest_batch(self, device_bytes: int, steps: int) -> int:
        """Return the largest power of two that should fit a GPU, with the traces of episodes of `steps` steps."""
        rows = min(
            _WIDEST,
            int(_SHARE_FOR_PHYSICS * device_bytes) // self.row_bytes,
            MAX_TRACE_BYTES // (_TRACE_BYTES * steps),
        )
        return 1 << (max(1, rows).bit_length() - 1)

    @contextmanager
    def explaining_lack(self, width: int) -> Iterator[None]:
        """Turn a failure to allocate into an error that says what to change."""
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not _NO_ROOM.search(str(error)):
                raise
            cure = FULL_GPU_CURE
            if self._sorting_bytes > self._physics_bytes:
                cure = "Most of it is for deterministic mode: give --policy-warp-deterministic=off, or a lower batch"
            needed = width * self.row_bytes / _GIB
            raise PolicyEvalError(
                f"the device has too little memory for a batch of {width:,}, which takes about {needed:,.1f} GiB. "
                f"{cure}. The cause was: {str(error).splitlines()[0]}"
            ) from None


def _bytes_of(data: Any) -> int:
    return sum(array.capacity for array in arrays_in(data))


def _terms_per_constraint(warp_model: Any) -> int:
    """Return how many terms deterministic mode may have to sort for one constraint."""
    if not warp_model.is_sparse:
        return int(warp_model.nv)
    # The solver builds the upper triangle of its Hessian in one kernel, and updates it in another.
    coupled = int(warp_model.max_efc_J_rownnz)
    return coupled * (coupled + 1)
