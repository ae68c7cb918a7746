"""Finds where a named object's values, such as `joint("hinge").qpos`, lie in MuJoCo's fields."""

import difflib
from collections.abc import Iterable
from typing import Any, NamedTuple

import mujoco
import numpy as np
from mujoco.batch import DATA_FIELDS, MODEL_FIELDS

from pytest_policyeval.arrays.trees import Array


class FieldSlice(NamedTuple):
    """A slice of one field's flattened values, which has the shape of `value`."""

    # None if `value` is a constant that is the same in every episode.
    field: str | None
    start: int
    value: Any


class NamedViews:
    """Looks attributes up in MuJoCo's own named views of one model, and caches the answers."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._data = mujoco.MjData(model)
        self._known: dict[tuple[str, str | int, str], FieldSlice] = {}

    def find(self, kind: str, key: str | int, attribute: str) -> FieldSlice:
        """Return where `kind(key).attribute` lies."""
        found = self._known.get((kind, key, attribute))
        if found is None:
            found = self._search(kind, key, attribute)
            self._known[kind, key, attribute] = found
        return found

    def _search(self, kind: str, key: str | int, attribute: str) -> FieldSlice:
        names: list[str] = []
        for owner, fields in ((self._data, DATA_FIELDS), (self._model, MODEL_FIELDS)):
            if not hasattr(owner, kind):
                continue
            view = getattr(owner, kind)(key)
            names += dir(view)
            if (kind, attribute) == ("actuator", "moment"):
                raise AttributeError("an actuator's moment is sparse. Read sim.actuator_moment and sim.moment_rowadr.")
            value = getattr(view, attribute, None)
            if isinstance(value, int | str):
                return FieldSlice(None, 0, value)
            if isinstance(value, np.ndarray) and (found := _locate(value, owner, fields)):
                return found
        raise AttributeError(f"a {kind} has no field {attribute!r}{did_you_mean(attribute, names)}")


def _locate(view: Array, owner: Any, fields: Iterable[str]) -> FieldSlice | None:
    """Return the slice of the field whose memory `view` points into."""
    if not view.size:
        return FieldSlice(None, 0, view)
    for field in fields:
        whole = getattr(owner, field, None)
        if not isinstance(whole, np.ndarray):
            continue
        offset = view.ctypes.data - whole.ctypes.data
        if 0 <= offset < whole.nbytes:
            return FieldSlice(field, offset // whole.itemsize, view)
    return None


def did_you_mean(name: str, names: list[str]) -> str:
    """Return the end of a sentence about an unknown name, with any close matches."""
    close = difflib.get_close_matches(name, sorted(set(names)))
    if not close:
        return "."
    return f". Did you mean {' or '.join(close)}?"
