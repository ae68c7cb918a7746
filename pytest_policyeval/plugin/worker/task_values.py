"""This module lists, by name, the plain values that a task, its rules and its policies can read."""

import argparse
import enum
import functools
import hashlib
import inspect
import os
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from pytest_policyeval.base.project_code import (
    is_project_class,
    is_project_function,
    is_project_module,
    is_project_package_or_module,
)
from pytest_policyeval.tasks.gymnasium.task import GymTask, gym_options
from pytest_policyeval.tasks.objects.graph import global_names, slot_values, texts_in
from pytest_policyeval.tasks.protocol import Task

from .code_names import optional_attributes, optional_keys, reads_any_name

# These keep one reading within a few milliseconds.
_MAX_VALUES = 5_000
_MAX_ENTRIES = 200
_MAX_ARRAY_BYTES = 2**22
_PLAIN = (int, float, complex, str, bytes, type(None), np.generic, enum.Enum, os.PathLike, range)

_NamedValues = Iterator[tuple[str, Any]]


def read_values(roots: Mapping[str, object]) -> dict[str, str]:
    """Return a name and a text for each value in reach of `roots`, the nearest first.

    It follows containers and the project's own objects, classes and functions, and never goes into a library.
    """
    values: dict[str, str] = {}
    # It holds the objects too, so that no id is used again meanwhile.
    seen: dict[int, object] = {}
    names: dict[int, str] = {}
    queue = deque(roots.items())
    while queue and len(values) < _MAX_VALUES:
        name, value = queue.popleft()
        values[name] = _text(value)
        if not issubclass(type(value), _PLAIN) and id(value) not in seen:
            seen[id(value)] = value
            queue.extend(_parts(name, value))
            names[id(value)] = name
    functions = [value for value in seen.values() if type(value) is types.FunctionType and is_project_function(value)]
    return _missing_attributes(values, functions) | _without_unread_keys(values, functions, seen, names)


def _missing_attributes(values: Mapping[str, str], functions: Sequence[types.FunctionType]) -> dict[str, str]:
    """Name the attributes that the functions would read if they were there, so that adding one is a change."""
    attributes = {name for function in functions for name in optional_attributes(function)}
    if not attributes:
        return {}
    splits = (key.rpartition(".") for key in values)
    owners = list(dict.fromkeys(owner for owner, _, name in splits if owner and name.isidentifier()))
    keys = (f"{owner}.{name}" for owner in owners[:_MAX_ENTRIES] for name in sorted(attributes))
    return {key: "None" for key in keys if key not in values}


def _without_unread_keys(
    values: dict[str, str], functions: Sequence[types.FunctionType], seen: Mapping[int, Any], names: Mapping[int, str]
) -> dict[str, str]:
    """Drop the entries of dicts and modules that no function names. `seen` and `names` are by object id."""
    texts = {text for function in functions for text in texts_in(function.__code__)}
    attributes = {name for function in functions for name in global_names(function)}
    optional = {key for function in functions for key in optional_keys(function)}
    unread: tuple[str, ...] = ()
    for key, value in seen.items():
        if issubclass(type(value), dict) and optional:
            values[f"which optional keys {names[key]} has"] = repr(sorted(optional.intersection(dict.keys(value))))
        # Code that looks some keys up by name is taken to read only those.
        if type(value) is dict and not texts.isdisjoint(value) and len(value) <= _MAX_ENTRIES:
            values.pop(names[key], None)
            unread += tuple(f"{names[key]}[{each!r}]" for each in value if each not in texts)
        elif is_project_module(value) and not any(map(reads_any_name, functions)):
            for each in vars(value).keys() - attributes - texts:
                values.pop(f"{value.__name__}.{each}", None)
    return {name: text for name, text in values.items() if not name.startswith(unread)}


def _text(value: Any) -> str:
    """Describe a value in a text that changes when it does. Its parts get their own texts."""
    kind = type(value)
    if issubclass(kind, _PLAIN):
        return repr(value)
    if kind is np.ndarray and value.dtype != object and value.nbytes <= _MAX_ARRAY_BYTES:
        return f"the array {hashlib.sha256(value.tobytes()).hexdigest()[:8]}"
    if kind is types.FunctionType:
        return f"the function {value.__qualname__} of line {value.__code__.co_firstlineno}"
    if kind in (set, frozenset) and len(value) <= _MAX_ENTRIES:
        return f"a set of {', '.join(sorted(map(_text, value))) or 'nothing'}"
    if kind in (list, tuple, dict, set):
        return f"a {kind.__name__} of {len(value)}"
    if issubclass(kind, type):
        return f"the class {value.__qualname__}"
    return f"a {kind.__qualname__}"


def _parts(name: str, value: Any) -> _NamedValues:
    """Yield the values that a value holds, each with its name."""
    kind = type(value)
    if issubclass(kind, dict) and len(value) <= _MAX_ENTRIES:
        yield from ((f"{name}[{key!r}]", part) for key, part in value.items() if isinstance(key, _PLAIN))
    elif issubclass(kind, list | tuple) and len(value) <= _MAX_ENTRIES:
        yield from ((f"{name}[{index}]", part) for index, part in enumerate(value))
    elif kind is functools.partial:
        yield from ((f"{name}.{part}", getattr(value, part)) for part in ("func", "args", "keywords"))
    elif kind in (types.MethodType, staticmethod, classmethod):
        yield from ((f"{name}.{part}", getattr(value, part, None)) for part in ("__func__", "__self__"))
    elif kind is property:
        yield f"{name}.fget", value.fget
    elif kind is types.FunctionType:
        yield from _named_by(value)
    elif issubclass(kind, type):
        yield from _attributes(value.__qualname__, value, {})
    elif issubclass(kind, GymTask):
        yield from _attributes(name, kind, vars(value))
        yield from _registered(value)
    elif is_project_class(kind) or issubclass(kind, Task | types.SimpleNamespace | argparse.Namespace):
        yield from _attributes(name, kind, {**getattr(value, "__dict__", {}), **slot_values(value)})
    elif is_project_module(value):
        # It is held as a configuration.
        plain = {key: part for key, part in vars(value).items() if isinstance(part, _PLAIN)}
        yield from _attributes(value.__name__, object, plain)


def _registered(task: GymTask) -> _NamedValues:
    """Yield what makes the environment of a Gymnasium id."""
    registry = getattr(sys.modules.get("gymnasium"), "registry", {})
    env = gym_options(task).env
    if isinstance(env, str) and (spec := registry.get(env.rpartition(":")[2])):
        entry_point = spec.entry_point
        if isinstance(entry_point, str):
            module, _, attribute = entry_point.partition(":")
            entry_point = getattr(sys.modules.get(module), attribute, None)
        # A module that is not imported yet has not been changed either.
        if entry_point is not None:
            yield spec.id, (entry_point, spec.kwargs)


def _attributes(name: str, cls: type, own: Mapping[str, Any]) -> _NamedValues:
    """Yield an object's own attributes, and those of the project's classes that it inherits."""
    found: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        if is_project_class(base):
            found.update(vars(base))
    for key, value in {**found, **own}.items():
        if not key.startswith("__") or inspect.isfunction(value):
            yield f"{name}.{key}", value


def _named_by(function: types.FunctionType) -> _NamedValues:
    """Yield the closure's values, the globals and the environment variables that a function's code names."""
    if not is_project_function(function):
        return
    for key, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            yield f"{key} in {function.__qualname__}", cell.cell_contents
    names = dict.fromkeys(global_names(function))
    modules = _imported_in(function, names)
    for name in names:
        if name in function.__globals__:
            value = function.__globals__[name]
            if is_project_package_or_module(value):
                modules.append(value)
            else:
                yield f"{function.__module__}.{name}", value
    yield from _members(modules, [*names, *texts_in(function.__code__)], whole=reads_any_name(function))
    if names.keys() & {"environ", "getenv"}:
        texts = texts_in(function.__code__)
        yield from ((f"the variable {text}", os.environ.get(text)) for text in texts if text.isidentifier())


def _imported_in(function: types.FunctionType, names: Iterable[str]) -> list[Any]:
    """Return the project's modules that an import inside the function may name."""
    package = function.__globals__.get("__package__")
    candidates = [sys.modules.get(full) for name in names for full in (name, f"{package}.{name}")]
    return list(filter(is_project_package_or_module, candidates))


def _members(modules: list[Any], names: Sequence[str], whole: bool) -> _NamedValues:
    """Yield the named members of these modules, and of the modules among those. `whole` adds the modules themselves."""
    waiting = deque(modules)
    seen = set()
    while waiting:
        module = waiting.popleft()
        if module in seen:
            continue
        seen.add(module)
        if whole:
            yield module.__name__, module
        for name in filter(vars(module).__contains__, names):
            value = vars(module)[name]
            if is_project_package_or_module(value):
                waiting.append(value)
            else:
                yield f"{module.__name__}.{name}", value
