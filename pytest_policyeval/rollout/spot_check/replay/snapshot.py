"""The state that a policy or a task holds at one moment, so that a replay can start from it."""

from collections import deque
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from pytest_policyeval.arrays.jax_arrays import may_be_jax_key
from pytest_policyeval.base.project_code import is_project_class, is_project_function
from pytest_policyeval.policies.calling.state.reach import is_a
from pytest_policyeval.tasks.objects.graph import SCALARS, children, global_names

from .generator_states import get_state, is_generator, set_state

# A live policy may hold its trainer, and through it a replay buffer.
_MOST_OBJECTS = 10_000
_MOST_ENTRIES = 4_096
_MOST_BYTES = 2**24
_CONTAINERS = (dict, list, set, deque)
_DATA = (*_CONTAINERS, tuple, np.ndarray, torch.Tensor)
_ABSENT = object()


class Snapshot:
    """Keeps the random generators, the small containers and arrays, and the project's own objects in reach of `roots`.

    Restoring writes them back in place. State that lives anywhere else, as in compiled code, is not kept.
    """

    def __init__(self, roots: Sequence[object]) -> None:
        self.generators: list[Any] = []
        self._undo: list[Callable[[], object]] = []
        self._bytes = 0
        self.roots = roots
        #: Whether a JAX key is in reach. It is a plain array, so its draws cannot be watched.
        self.has_jax_key = False
        for value, in_library in _in_reach(roots):
            if is_generator(value):
                self.generators.append(value)
            elif may_be_jax_key(value):
                self.has_jax_key = True
            elif not (in_library and is_a(value, _DATA)):
                self._keep(value)
        self._states = [get_state(generator) for generator in self.generators]

    def restore_generators(self) -> None:
        for generator, state in zip(self.generators, self._states, strict=True):
            set_state(generator, state)

    def restore(self) -> None:
        self.restore_generators()
        with torch.no_grad():
            for undo in self._undo:
                # Frozen objects and read-only arrays refuse, and cannot have changed either.
                with suppress(AttributeError, RuntimeError, TypeError, ValueError):
                    undo()

    def _keep(self, value: Any) -> None:
        if is_a(value, _CONTAINERS):
            if len(value) <= _MOST_ENTRIES:
                self._keep_contents(value)
        elif is_a(value, (np.ndarray, torch.Tensor)):
            self._keep_array(value)
        elif is_a(value, FunctionType):
            self._keep_variables(value)
        elif is_a(value, type):
            if is_project_class(value):
                self._undo.append(partial(_restore_class, value, _class_values(value)))
        elif _has_own_attributes(value):
            self._keep_contents(getattr(value, "__dict__", {}))

    def _keep_contents(self, container: Any) -> None:
        saved = dict(container) if is_a(container, dict) else list(container)
        self._undo.append(partial(_refill, container, saved))

    def _keep_array(self, array: Any) -> None:
        is_dense = is_a(array, np.ndarray) or array.layout == torch.strided
        if is_a(array, torch.nn.Parameter) or not is_dense or self._bytes + array.nbytes > _MOST_BYTES:
            return
        self._bytes += array.nbytes
        if is_a(array, np.ndarray):
            self._undo.append(partial(np.copyto, array, array.copy()))
        else:
            self._undo.append(partial(_restore_tensor, array, array.detach().clone()))

    def _keep_variables(self, function: FunctionType) -> None:
        if not is_project_function(function):
            return
        for cell in function.__closure__ or ():
            with suppress(ValueError):
                self._undo.append(partial(_set_cell, cell, cell.cell_contents))
        self._keep_contents(vars(function))
        for name in global_names(function):
            self._undo.append(partial(_set_global, function.__globals__, name, function.__globals__.get(name, _ABSENT)))


def _in_reach(roots: Sequence[object]) -> Iterator[tuple[Any, bool]]:
    """Yield each object, and whether a library's object holds it. Winding back a part of that would break it.

    The nearest come first, so that the limit drops only those that are far away.
    """
    seen: dict[int, object] = {}
    queue = deque((root, False) for root in roots)
    while queue and len(seen) < _MOST_OBJECTS:
        value, in_library = queue.popleft()
        if is_a(value, SCALARS) or id(value) in seen:
            continue
        seen[id(value)] = value
        yield value, in_library
        if not is_a(value, _DATA):
            in_library = not (is_a(value, (type, FunctionType, partial)) or _has_own_attributes(value))
        queue.extend((held, in_library) for held in _held_by(value)[:_MOST_ENTRIES])


def _has_own_attributes(value: object) -> bool:
    return is_project_class(type(value)) or is_a(value, (torch.nn.Module, SimpleNamespace))


def _held_by(value: Any) -> list[Any]:
    if is_a(value, type):
        return [*_class_values(value).values(), *value.__bases__] if is_project_class(value) else []
    if is_a(value, np.random.Generator):
        # It counts the generators that were spawned.
        return [getattr(value.bit_generator, "seed_seq", None)]
    if is_generator(value):
        return []
    if is_a(value, (staticmethod, classmethod)):
        return [value.__func__]
    if is_a(value, _CONTAINERS) and len(value) > _MOST_ENTRIES:
        return []
    if is_a(value, FunctionType):
        held = [*children(value), *vars(value).values()]
        if is_project_function(value):
            held += [value.__globals__.get(name) for name in global_names(value)]
        return held
    return [*children(value), type(value)]


def _class_values(cls: type) -> dict[str, Any]:
    return {name: value for name, value in vars(cls).items() if is_a(value, FunctionType) or not name.startswith("__")}


def _restore_class(cls: type, saved: dict[str, Any]) -> None:
    for name, value in _class_values(cls).items():
        if name not in saved:
            delattr(cls, name)
        elif value is not saved[name]:
            setattr(cls, name, saved[name])


def _restore_tensor(tensor: torch.Tensor, saved: torch.Tensor) -> None:
    # Autograd counts every write, also of equal values.
    if not torch.equal(tensor, saved):
        tensor.copy_(saved)


def _refill(container: Any, saved: Any) -> None:
    container.clear()
    if is_a(container, (list, deque)):
        container.extend(saved)
    else:
        container.update(saved)


def _set_cell(cell: CellType, value: object) -> None:
    cell.cell_contents = value


def _set_global(namespace: MutableMapping[str, Any], name: str, value: object) -> None:
    if value is _ABSENT:
        namespace.pop(name, None)
    else:
        namespace[name] = value
