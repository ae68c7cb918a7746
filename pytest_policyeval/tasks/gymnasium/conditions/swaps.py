"""Exchanges an environment's own numbers for those under the conditions, in many arrays at once."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from pytest_policyeval.arrays.trees import Array


class Entries(NamedTuple):
    """Some entries of a contiguous array. Each becomes its value times its factor, plus its offset."""

    array: Array
    # Indices into the flattened array.
    places: Array
    factors: Array
    offsets: Array

    @classmethod
    def changed(cls, array: Array, factors: Array, offsets: Array) -> "Entries":
        """Return the entries that these factors and offsets change. Both have the array's size."""
        factors, offsets = factors.ravel(), offsets.ravel()
        places = np.flatnonzero((factors != 1) | (offsets != 0))
        return cls(array, places, factors[places], offsets[places])

    @classmethod
    def replaced(cls, array: Array, values: Array) -> "Entries":
        """Return all entries, with values that take their place."""
        return cls(array, np.arange(array.size), np.zeros(array.size), values.ravel().copy())


class Swap:
    """Entries that hold either the environment's own values or those under the conditions.

    Their arrays must have one type, and lie in one block of memory. A single index then reaches them all, which is
    several times faster than visiting each array.
    """

    __slots__ = ("_changed", "_factors", "_memory", "_offsets", "_own", "_own_bytes", "_places")

    def __init__(self, entries: Sequence[Entries]) -> None:
        first = min((each.array for each in entries), key=lambda array: array.ctypes.data)
        places = [each.places + (each.array.ctypes.data - first.ctypes.data) // first.itemsize for each in entries]
        self._places = np.concatenate(places)
        self._memory = as_strided(first.reshape(-1), shape=(self._places.max() + 1,), strides=(first.itemsize,))
        self._factors = np.concatenate([each.factors for each in entries])
        self._offsets = np.concatenate([each.offsets for each in entries])
        self._note_own(self._memory[self._places])

    def _note_own(self, own: Array) -> None:
        self._own = own
        self._own_bytes = own.tobytes()
        # A value that is replaced may be infinite, and 0 times that is not 0.
        kept = np.where(self._factors == 0, 0, own)
        self._changed = (kept * self._factors + self._offsets).astype(own.dtype)

    def put_in(self) -> None:
        own = self._memory[self._places]
        if own.tobytes() != self._own_bytes:
            self._note_own(own)
        self._memory[self._places] = self._changed

    def take_out(self) -> None:
        self._memory[self._places] = self._own


def model_swaps(entries: Mapping[str, Entries]) -> list[Swap]:
    """Return the fewest swaps that cover these fields of one model, which are given by name."""
    blocks: dict[object, list[Entries]] = {}
    for name, each in entries.items():
        if each.places.size:
            # MuJoCo allocates a model's arrays together. A field such as `opt.o_friction` is not among them.
            part, _, _ = name.rpartition(".")
            blocks.setdefault((part, each.array.dtype), []).append(each)
    return [Swap(block) for block in blocks.values()]
