"""Reads the numbers in a vector environment's `info`, so that an ending row shows its last step."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from pytest_policyeval.base.errors import PolicyEvalError

from .backend import convert_like, where_rows, zeros_like

#: The keys under which an environment may give the last observation of a row that it has reset.
FINAL_OBSERVATION_KEYS = ("final_obs", "final_observation")
_NUMBER = (int, float, np.number, np.bool_)


class StepInfo(NamedTuple):
    """The numbers in one step's `info`."""

    values: dict[str, Any]
    # For each key that some rows may lack, a mask of the rows that have it.
    present: dict[str, Any]


class _InfoEntry(NamedTuple):
    values: Any
    # A mask of the rows that have a value, or None if all do.
    present: Any


class InfoReader:
    """Reads the `info` of each step of one batch.

    A key stays once it has been seen. Rows that are starting over lack it, and soon that may be
    all of them.
    """

    def __init__(self, width: int) -> None:
        self._width = width
        self._previous: dict[str, Any] = {}

    def read(self, info: Mapping[str, Any], done: Any) -> StepInfo:
        """Return the step's numbers.

        In the `done` rows they come from `final_info`, if there is one.
        """
        current = self._entries(info)
        final_info = info.get("final_info")
        final: dict[str, _InfoEntry] = {}
        if final_info is not None:
            if not isinstance(final_info, Mapping):
                raise PolicyEvalError("info['final_info'] must be a dict of arrays, as in Gymnasium 1.1 and later.")
            final = self._entries(final_info)

        # The newest array of each key gives its shape and type.
        templates = dict(self._previous)
        for entries in (current, final):
            templates.update({key: entry.values for key, entry in entries.items()})

        result = StepInfo({}, {})
        for key, template in templates.items():
            absent = _InfoEntry(template, convert_like(template, done & False))
            entry = current.get(key, absent)
            if final_info is not None:
                entry = _merge(done, final.get(key, absent), entry, template)
            if entry.present is None:
                result.values[key] = entry.values
            else:
                result.values[key] = _fill_absent_rows(entry)
                result.present[key] = entry.present
        self._previous = result.values
        return result

    def _entries(self, info: Mapping[str, Any]) -> dict[str, _InfoEntry]:
        """Return the entries of `info` that hold numbers for each row."""
        entries = {}
        for key, values in info.items():
            if key in FINAL_OBSERVATION_KEYS or str(key).startswith("_"):
                continue
            if getattr(values, "shape", ())[:1] != (self._width,):
                continue
            # Gymnasium keeps the mask of each key under the same name with an underscore.
            entry = _numeric_entry(values, info.get(f"_{key}"))
            if entry is not None:
                entries[key] = entry
        return entries


def _numeric_entry(values: Any, present: Any) -> _InfoEntry | None:
    """Return the entry, or None if it does not hold numbers."""
    if isinstance(values, np.ndarray) and values.dtype == object:
        if not all(value is None or isinstance(value, _NUMBER) for value in values):
            return None
        given = np.array([value is not None for value in values])
        if present is not None:
            given = given & convert_like(given, present)
        present = given
        # False is the narrowest number, so it leaves the type to the other rows.
        values = np.array([False if value is None else value for value in values])
    if not torch.is_tensor(values) and values.dtype.kind not in "fiub":
        return None
    if present is not None:
        present = convert_like(values, present)
    return _InfoEntry(values, present)


def _merge(done: Any, final: _InfoEntry, current: _InfoEntry, template: Any) -> _InfoEntry:
    """Return `final` in the rows that are done, and `current` in the others."""

    def mask(entry: _InfoEntry) -> Any:
        if entry.present is None:
            return convert_like(template, done | True)
        return entry.present

    values = where_rows(done, final.values, current.values)
    return _InfoEntry(values, where_rows(done, mask(final), mask(current)))


def _fill_absent_rows(entry: _InfoEntry) -> Any:
    if "float" in str(entry.values.dtype):
        # Gymnasium fills in zeros, and a margin of zero would count as safe.
        filler = entry.values * np.nan
    else:
        # Other types get Gymnasium's zero, and never the value from an earlier step.
        filler = zeros_like(entry.values)
    return where_rows(entry.present, entry.values, filler)
