"""The state that a policy or a task holds at one moment, so that a replay can start from it."""

import random
import sys
from collections import deque
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from ...policies.reach import is_a
from ...tasks.object_graph import SCALARS, children, global_names, is_random_generator
from ..project_code import is_project_class, is_project_function

# A live policy may hold its trainer, and through it a replay buffer.
_MOST_OBJECTS = 10_000
_MOST_ENTRIES = 4_096
_MOST_BYTES = 2**24
_CONTAINERS = (dict, list, set, deque)
_ABSENT = object()


class Snapshot:
    """Keeps the random generators, the small containers and arrays, and the project's own objects in reach of `roots`.

    Restoring writes them back in place. State that lives anywhere else, as in compiled code, is not kept.
    """

    def __init__(self, roots: Sequence[object]) -> None:
        self.generators: list[Any] = []
        self._undo: list[Callable[[], object]] = []
        self._bytes = 0
        for value in _in_reach(roots):
            self._keep(value)
        self._states = generator_states(self.generators)

    def restore_generators(self) -> None:
        for generator, state in zip(self.generators, self._states, strict=True):
            _set_state(generator, state)

    def restore(self) -> None:
        self.restore_generators()
        with torch.no_grad():
            for undo in self._undo:
                # Frozen objects and read-only arrays refuse, and cannot have changed either.
                with suppress(AttributeError, RuntimeError, TypeError, ValueError):
                    undo()

    def _keep(self, value: Any) -> None:
        if is_a(value, random.SystemRandom):
            return
        if is_random_generator(value):
            self.generators.append(value)
        elif is_a(value, _CONTAINERS):
            if len(value) <= _MOST_ENTRIES:
                self._keep_contents(value)
        elif is_a(value, (np.ndarray, torch.Tensor)):
            self._keep_array(value)
        elif is_a(value, FunctionType):
            self._keep_variables(value)
        elif is_a(value, type):
            if is_project_class(value):
                self._undo.append(partial(_restore_class, value, _class_values(value)))
        elif is_project_class(type(value)) or is_a(value, (torch.nn.Module, SimpleNamespace)):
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
            self._undo.append(partial(array.copy_, array.detach().clone()))

    def _keep_variables(self, function: FunctionType) -> None:
        if not is_project_function(function):
            return
        for cell in function.__closure__ or ():
            with suppress(ValueError):
                self._undo.append(partial(_set_cell, cell, cell.cell_contents))
        self._keep_contents(vars(function))
        for name in global_names(function):
            self._undo.append(partial(_set_global, function.__globals__, name, function.__globals__.get(name, _ABSENT)))


def generator_states(generators: Sequence[Any]) -> list[Any]:
    return [_state(generator) for generator in generators]


def fingerprint(generators: Sequence[Any]) -> list[str]:
    """Return something that differs once any of the generators has drawn."""
    with np.printoptions(threshold=sys.maxsize):
        return [repr(state.tolist() if torch.is_tensor(state) else state) for state in generator_states(generators)]


def global_generators() -> list[Any]:
    cuda = torch.cuda.default_generators if torch.cuda.is_initialized() else ()  # type: ignore[no-untyped-call]
    return [random, np.random.mtrand._rand, torch.default_generator, *cuda]


def _state(generator: Any) -> Any:
    if is_a(generator, np.random.Generator):
        return generator.bit_generator.state
    if is_a(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if is_a(generator, torch.Generator):
        return generator.get_state()
    return generator.getstate()


def _set_state(generator: Any, state: Any) -> None:
    if is_a(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif is_a(generator, (np.random.RandomState, torch.Generator)):
        generator.set_state(state)
    else:
        generator.setstate(state)


def _in_reach(roots: Sequence[object]) -> Iterator[Any]:
    """Yield the nearest objects first, so that the limit drops only those that are far away."""
    seen: dict[int, object] = {}
    queue = deque(roots)
    while queue and len(seen) < _MOST_OBJECTS:
        value = queue.popleft()
        if not is_a(value, SCALARS) and id(value) not in seen:
            seen[id(value)] = value
            yield value
            queue.extend(_held_by(value)[:_MOST_ENTRIES])


def _held_by(value: Any) -> list[Any]:
    if is_a(value, type):
        return [*_class_values(value).values(), *value.__bases__] if is_project_class(value) else []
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
