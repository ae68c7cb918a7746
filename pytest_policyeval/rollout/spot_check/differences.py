"""This module finds the rows in which two runs of the same episodes differ."""

from typing import NamedTuple

import numpy as np

from pytest_policyeval.arrays.trees import Mask, Tree, leaves

# This tolerance is relative. Work that is done in another order, or on a GPU, differs by less.
_ROUNDING = 1e-4


class Difference(NamedTuple):
    """This says where two runs first differ."""

    row: int
    # 0 is the start.
    step: int
    # Whether rounding alone could explain it.
    only_rounding: bool = False


def differing_rows(first: Tree, second: Tree, live: Mask, *, beyond_rounding: bool) -> Mask:
    """Return which of the live rows differ between two batches of values."""
    differs = np.zeros_like(live)
    for ours, theirs in zip(leaves(first), leaves(second), strict=True):
        if ours.shape != theirs.shape:
            return live.copy()
        if ours.dtype.kind == "f":
            # Replays nearly always match to the bit, and this shows it far sooner than `isclose`.
            if ours.dtype == theirs.dtype and ours.tobytes() == theirs.tobytes():
                continue
            tolerance = 0.0
            if beyond_rounding:
                tolerance = _ROUNDING
            equal = np.isclose(ours, theirs, rtol=tolerance, atol=tolerance / 10, equal_nan=True)
        else:
            equal = ours == theirs
        differs |= ~equal.reshape(len(live), -1).all(axis=1)
    return differs & live
