"""Copies of a user's objects, so that a write by one environment, batch or rule does not reach another."""

import copy
import dataclasses
import enum
import logging
from collections.abc import Callable, Mapping
from types import CellType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from .graph import CALLABLES, CONTAINERS, SCALARS, cell_value, children, is_tensor, reachable


def copy_data(value: Any) -> Any:
    """Return a copy of arrays and tensors, and of the dicts, lists and tuples around them.

    Other objects are shared.
    """
    if isinstance(value, np.ndarray):
        return value.copy()
    if type(value) in (list, tuple):
        return type(value)(map(copy_data, value))
    if isinstance(value, dict):
        copied = copy.copy(value)
        for key, item in value.items():
            copied[key] = copy_data(item)
        return copied
    if is_tensor(value):
        return value.detach().clone()
    return value


def deep_copy(value: Any) -> Any:
    """Return a deep copy of `value`, as `Copier` makes it."""
    if isinstance(value, SCALARS):
        return value
    return Copier(value).copy()[0]


class Copier:
    """Makes deep copies of one object. It differs from `copy.deepcopy` in two ways.

    A function that closes over a copied object is remade to close over the copy. What cannot be
    copied, such as an open file, is shared, and the container around it is still copied.

    Args:
        root: the object to copy.
        share: says which objects all copies share.
        replaced: by `id`, objects that are not copied because their replacements exist already.
    """

    def __init__(
        self,
        root: Any,
        share: Callable[[Any], bool] = lambda value: False,
        replaced: Mapping[int, Any] | None = None,
    ) -> None:
        self._root = root
        self._share = share
        self._fixed = dict(replaced or {})
        #: The objects that the root holds as data. The search stops at functions and at what is
        #: shared.
        self.data = list(reachable(root, self._data_children))
        self._owned = {id(value) for value in self.data if self._is_owned(value)} | set(replaced or ())
        self._closures = self._find_closures()

    def copy(self) -> tuple[Any, Mapping[int, Any]]:
        """Return a new copy, and the copy of each object in it by the `id` of its original."""
        try:
            return self._copy()
        except Exception:
            # Objects refuse to be copied with all kinds of exception.
            seen: set[int] = set()
            for value in (self._root, *(held for function in self._closures for held in children(function))):
                self._share_what_cannot_be_copied(value, seen)
        return self._copy()

    def _data_children(self, value: Any) -> list[Any]:
        # A bare object() is a sentinel, which is compared by identity.
        if isinstance(value, ModuleType) or type(value) is object or self._share(value):
            self._fixed.setdefault(id(value), value)
        if id(value) in self._fixed or isinstance(value, FunctionType) or _is_copied_by_name(value):
            return []
        return children(value)

    def _is_owned(self, value: object) -> bool:
        if id(value) in self._fixed or _is_copied_by_name(value):
            return False
        return not isinstance(value, (*CALLABLES, tuple, frozenset))

    def _find_closures(self) -> list[FunctionType]:
        found = []
        functions = [value for value in self.data if isinstance(value, FunctionType)]
        for value in reachable(functions, self._children_that_lead_back):
            if isinstance(value, FunctionType) and self._leads_back(value):
                found.append(value)
        return found

    def _children_that_lead_back(self, value: object) -> list[Any]:
        if id(value) in self._owned:
            return []
        return [child for child in children(value) if self._leads_back(child)]

    def _leads_back(self, start: object) -> bool:
        """Return whether `start` refers to a copied object, through functions, containers and one other object.

        Going further would take in things like pytest's `request`, which refers to everything.
        """

        def through_plain(value: Any) -> list[Any]:
            if isinstance(value, (*CONTAINERS, *CALLABLES)):
                return children(value)
            return []

        near = list(reachable(start, through_plain))
        far = reachable([children(value) for value in near if id(value) not in self._fixed], through_plain)
        return any(id(value) in self._owned for value in (*near, *far))

    def _copy(self) -> tuple[Any, Mapping[int, Any]]:
        memo = dict(self._fixed)
        # Functions that share a variable must go on sharing it. The cells are filled last, as they
        # may form a cycle.
        cells: dict[int, tuple[CellType, CellType]] = {}
        for function in self._closures:
            memo[id(function)] = self._remade(function, cells)
        copied = copy.deepcopy(self._root, memo)

        def rebound(held: Any) -> Any:
            if self._leads_back(held):
                return copy.deepcopy(held, memo)
            return held

        for old, new in cells.values():
            new.cell_contents = rebound(old.cell_contents)
        for function in self._closures:
            remade = memo[id(function)]
            remade.__defaults__ = tuple(map(rebound, function.__defaults__ or ()))
            remade.__kwdefaults__ = {name: rebound(held) for name, held in (function.__kwdefaults__ or {}).items()}
        return copied, memo

    def _remade(self, function: FunctionType, cells: dict[int, tuple[CellType, CellType]]) -> FunctionType:
        closure = []
        for cell in function.__closure__ or ():
            if self._leads_back(cell_value(cell)):
                _, new_cell = cells.setdefault(id(cell), (cell, CellType()))
                closure.append(new_cell)
            else:
                closure.append(cell)
        remade = FunctionType(function.__code__, function.__globals__, function.__name__, None, tuple(closure))
        remade.__qualname__ = function.__qualname__
        vars(remade).update(vars(function))
        return remade

    def _share_what_cannot_be_copied(self, value: Any, seen: set[int]) -> None:
        if id(value) in seen or self._can_copy(value):
            return
        seen.add(id(value))
        # Any other object may need its parts to stay together, as a queue needs its lock.
        if isinstance(value, (*CONTAINERS, SimpleNamespace)) or dataclasses.is_dataclass(value):
            for child in children(value):
                self._share_what_cannot_be_copied(child, seen)
            if self._can_copy(value):
                return
        self._fixed[id(value)] = value

    def _can_copy(self, value: Any) -> bool:
        try:
            copy.deepcopy(value, dict(self._fixed))
        except Exception:
            return False
        return True


def _is_copied_by_name(value: object) -> bool:
    """Return whether `copy.deepcopy` gives `value` itself, because there is only one of its name."""
    return isinstance(value, type | enum.Enum | logging.Logger)
