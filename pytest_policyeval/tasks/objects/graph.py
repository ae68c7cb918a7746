"""Finds the objects that a user's object refers to, and tells whether their values have changed."""

import random
import sys
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from pytest_policyeval.tasks.mujoco_common.health import model_sha256

SCALARS = (type(None), bool, int, float, complex, str, bytes, np.generic)
CONTAINERS = (dict, list, tuple, set, frozenset, deque)
CALLABLES = (FunctionType, MethodType, partial)


def is_tensor(value: object) -> bool:
    """Return whether `value` is a torch tensor, without importing torch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_random_generator(value: object) -> bool:
    """Return whether `value` is a random generator of Python's, numpy's or torch's."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Generator):
        return True
    return isinstance(value, random.Random | np.random.Generator | np.random.RandomState)


def slot_values(value: object) -> dict[str, Any]:
    """Return the attributes that `value` keeps in `__slots__`."""
    found = {}
    for cls in type(value).__mro__:
        if "__slots__" not in vars(cls):
            continue
        for name, member in vars(cls).items():
            if isinstance(member, MemberDescriptorType):
                with suppress(AttributeError):
                    found[name] = member.__get__(value)
    return found


def cell_value(cell: CellType) -> Any:
    """Return the value of a closure's variable, or None if it has not been assigned yet."""
    try:
        return cell.cell_contents
    except ValueError:
        return None


def children(value: Any) -> list[Any]:
    """Return the objects that `value` holds.

    A function holds its closure and its defaults, but not its globals.
    """
    if isinstance(value, (*SCALARS, type, ModuleType)) or is_tensor(value):
        return []
    if isinstance(value, np.ndarray):
        if value.dtype == object:
            return list(value.flat)
        return []
    if isinstance(value, FunctionType):
        defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        return [*defaults, *map(cell_value, value.__closure__ or ())]
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    held = [*getattr(value, "__dict__", {}).values(), *slot_values(value).values()]
    if isinstance(value, partial):
        held += [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, dict):
        held += [*value, *value.values()]
    elif isinstance(value, CONTAINERS):
        held += value
    return held


def reachable(root: object, expand: Callable[[Any], list[Any]] = children) -> Iterator[Any]:
    """Yield `root` and every object that `expand` leads to from it, each once.

    Scalars are left out.
    """
    seen: dict[int, object] = {}
    waiting = [root]
    while waiting:
        value = waiting.pop()
        if isinstance(value, SCALARS) or id(value) in seen:
            continue
        seen[id(value)] = value
        yield value
        waiting += expand(value)


def named_globals(function: FunctionType) -> list[Any]:
    """Return the global values that the function's code names."""
    return [function.__globals__[name] for name in global_names(function) if name in function.__globals__]


def global_names(function: FunctionType) -> list[str]:
    """Return the globals and attributes that the function's code names, nested functions included."""
    names: list[str] = []
    codes = [function.__code__]
    while codes:
        code = codes.pop()
        names += code.co_names
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return names


def texts_in(code: CodeType) -> Iterator[str]:
    """Yield the strings that stand in some code, nested functions included."""
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from texts_in(constant)
        else:
            parts = [constant]
            if isinstance(constant, tuple | frozenset):
                parts = list(constant)
            yield from (part for part in parts if isinstance(part, str))


def own_state(value: Any) -> object:
    """Return a summary of what `value` itself holds.

    It differs after a write to `value`, but not to its children.
    """
    if is_tensor(value):
        # Reading the values would wait for the device. Tensors made in inference mode do not count
        # their writes.
        if value.is_inference():
            return None
        return value._version
    if isinstance(value, np.ndarray) and value.dtype != object:
        return zlib.crc32(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
    mujoco = sys.modules.get("mujoco")
    if mujoco is not None and isinstance(value, mujoco.MjModel):
        return model_sha256(value)
    if isinstance(value, CONTAINERS):
        held = children(value)
    else:
        # Reading an object may fill a private cache, as it does in a Path.
        named = {**getattr(value, "__dict__", {}), **slot_values(value)}
        held = [child for name, child in named.items() if not name.startswith("_")]
    return [repr(child) if isinstance(child, SCALARS) else id(child) for child in held]
