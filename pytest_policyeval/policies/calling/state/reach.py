"""Finding the objects that a policy can reach: in attributes, containers, closures, partials and globals."""

import argparse
import functools
import gc
import sys
import types
import weakref
from collections import UserDict, UserList, defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch

from pytest_policyeval.policies.holder import PolicyHolder
from pytest_policyeval.tasks.protocol import Task

# A policy may hold its trainer, and through it a replay buffer of millions of entries.
_MAX_ENTRIES = 256
_MAX_OBJECTS = 100_000
# Apart from torch modules, neither the code nor the objects of these lead to a policy's networks.
_LIBRARIES = sys.stdlib_module_names | {
    "_pytest",
    "gymnasium",
    "matplotlib",
    "mujoco",
    "numpy",
    "pandas",
    "pluggy",
    "pytest",
    "pytest_policyeval",
    "scipy",
    "torch",
    "wandb",
}
_ENVIRONMENT_PACKAGES = ("gym", "gymnasium", "dm_env", "stable_baselines3", "rsl_rl", "torchrl")
_ENVIRONMENT_CLASSES = ("Env", "VectorEnv", "VecEnv", "Environment", "EnvBase")
# The classes of _LIBRARIES whose attributes are followed all the same.
_HOLDERS = (types.SimpleNamespace, argparse.Namespace, UserDict, UserList, PolicyHolder)
_PLAIN_VALUES = (int, float, complex, str, bytes, type(None), np.generic, np.ndarray, torch.Tensor)


@dataclass(frozen=True, eq=False)
class Reached:
    """An object, and the path by which it was first found."""

    value: Any
    # Its attribute, variable or key. Empty for the policy itself, and for a step that has no name.
    name: str = ""
    holder: "Reached | None" = None

    def holders(self) -> Iterator["Reached"]:
        """Yield the objects between this one and the policy, the nearest first."""
        holder = self.holder
        while holder is not None:
            yield holder
            holder = holder.holder

    @property
    def path(self) -> str:
        """The names that lead to it, such as `agent.net`."""
        names = [each.name for each in (self, *self.holders()) if each.name]
        return ".".join(reversed(names))


class Reach:
    """Everything that a policy can reach, found without running any of its code.

    All data is followed. Of code, only the methods and globals that reached code names are followed.
    """

    def __init__(self, policy: object) -> None:
        #: Every object that was found, the nearest first.
        self.objects: list[Reached] = []
        #: The attributes and globals that the user's own reached code names.
        self.names: set[str] = set()
        #: The names in all reached code, installed packages included, and those that any call uses.
        self.all_names = {"__call__", "__getattr__", "forward"}
        # Members of classes and modules, which are followed once reached code uses their name.
        self._not_yet_named: defaultdict[str, list[Reached]] = defaultdict(list)
        self._queue = deque([Reached(policy)])
        seen = set()
        while self._queue and len(self.objects) < _MAX_OBJECTS:
            found = self._queue.popleft()
            if id(found.value) not in seen:
                seen.add(id(found.value))
                self.objects.append(found)
                self._visit(found)

    def modules(self) -> list[Reached]:
        """Return the torch modules that are no part of another."""
        modules = [found for found in self.objects if is_a(found.value, torch.nn.Module)]
        children = {id(child) for found in modules for child in found.value._modules.values()}
        return [found for found in modules if id(found.value) not in children]

    def _visit(self, found: Reached) -> None:
        value = found.value
        if is_a(value, types.FunctionType):
            self._visit_function(found)
        elif is_a(value, type):
            for cls in value.__mro__:
                if not _is_library(cls.__module__):
                    self._add_when_named(vars(cls), found)
        elif is_a(value, types.ModuleType):
            if not _is_library(vars(value).get("__name__")):
                self._add_when_named(vars(value), found)
        elif not is_environment(value):
            for name, member in (*members(value), *_call_targets(value)):
                self._add(member, name, found)

    def _visit_function(self, found: Reached) -> None:
        function = found.value
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            # A variable that has no value yet raises.
            with suppress(ValueError):
                self._add(cell.cell_contents, name, found)
        for name, value in (*vars(function).items(), *(function.__kwdefaults__ or {}).items()):
            self._add(value, name, found)
        self._add(function.__defaults__, "", found)
        if _is_library(function.__globals__.get("__name__")):
            return
        names = _names_in(function.__code__)
        installed = "-packages" in function.__code__.co_filename
        if not installed:
            self.names.update(names)
        for name in names:
            # A name that is no global may be that of a module which the function imports.
            value = function.__globals__.get(name, sys.modules.get(name))
            # Following calls within an installed package would read all of it.
            if not (installed and is_a(value, (type, types.FunctionType, types.ModuleType))):
                self._add(value, name, found)
            self.all_names.add(name)
            self._queue.extend(self._not_yet_named.pop(name, ()))

    def _add(self, value: Any, name: str, holder: Reached) -> None:
        if not is_a(value, _PLAIN_VALUES):
            self._queue.append(Reached(value, name, holder))

    def _add_when_named(self, namespace: Any, holder: Reached) -> None:
        for name, value in list(namespace.items()):
            if name in self.all_names:
                self._add(value, name, holder)
            elif not is_a(value, _PLAIN_VALUES):
                self._not_yet_named[name].append(Reached(value, name, holder))


def modules_in(policy: object) -> list[torch.nn.Module]:
    """Return the outermost torch modules that a policy is, or can reach."""
    return [found.value for found in Reach(policy).modules()]


def is_a(value: object, kind: type | tuple[type, ...]) -> bool:
    """Test a type as `isinstance` does, but without reading `__class__`, which wakes a lazy proxy."""
    return issubclass(type(value), kind)


def is_environment(value: object) -> bool:
    """Tell whether this is a task or an environment, whose `reset` is not a policy's."""
    if is_a(value, Task):
        return True
    for cls in type(value).__mro__:
        if cls.__name__ in _ENVIRONMENT_CLASSES and _package(cls.__module__) in _ENVIRONMENT_PACKAGES:
            return True
    return False


def is_library_object(value: object) -> bool:
    """Tell whether an object's class and all its bases belong to libraries that hold no policy."""
    return all(_is_library(cls.__module__) for cls in type(value).__mro__)


def members(value: Any) -> list[tuple[str, Any]]:
    """Return the names and values of what an object or a container holds."""
    entries: list[tuple[str, Any]] = []
    if is_a(value, dict):
        entries += [(str(key), entry) for key, entry in islice(dict.items(value), _MAX_ENTRIES)]
    elif is_a(value, (list, tuple, deque, set, frozenset)):
        entries += [(str(index), entry) for index, entry in enumerate(islice(value, _MAX_ENTRIES))]
    if is_a(value, torch.nn.Module):
        return [*entries, *_module_members(value)]
    if is_a(value, (type, types.ModuleType)):
        return entries
    if is_a(value, _HOLDERS) or not is_library_object(value):
        entries += _attributes(value)
    return entries


def script_attributes(module: Any) -> dict[str, Any]:
    """Return a TorchScript module's buffers and plain attributes, which Python's `vars` does not show."""
    module_type: Any = torch._C.ConcreteModuleType.from_jit_type(module._c._type())
    attributes = {}
    for name, (_, is_parameter) in module_type.get_attributes().items():
        if not is_parameter:
            attributes[name] = module._c.getattr(name)
    return attributes


def _module_members(module: Any) -> list[tuple[str, Any]]:
    entries = [*module._modules.items(), *module._buffers.items()]
    if is_a(module, torch.jit.ScriptModule):
        return [*entries, *script_attributes(module).items()]
    for name, value in vars(module).items():
        # Every module has a dozen empty dicts for hooks.
        is_empty = is_a(value, (dict, set)) and not value
        if not is_empty and name not in ("_modules", "_buffers", "_parameters"):
            entries.append((name, value))
    return entries


def _attributes(value: Any) -> list[tuple[str, Any]]:
    """Return an object's `__dict__` and slots, without running its properties or `__getattr__`."""
    entries: list[tuple[str, Any]] = []
    with suppress(AttributeError):
        entries += object.__getattribute__(value, "__dict__").items()
    for cls in type(value).__mro__:
        if "__slots__" in vars(cls):
            for name, slot in vars(cls).items():
                if is_a(slot, types.MemberDescriptorType):
                    with suppress(AttributeError):
                        entries.append((name, slot.__get__(value)))
    return entries


def _call_targets(value: Any) -> list[tuple[str, Any]]:
    """Return what a callable or a descriptor passes its calls to, or else the object's class."""
    if is_a(value, functools.partial):
        targets = [value.func, *value.args, *value.keywords.values()]
    elif is_a(value, types.MethodType):
        targets = [value.__self__, value.__func__]
    elif is_a(value, (staticmethod, classmethod)):
        targets = [value.__func__]
    elif is_a(value, property):
        targets = [value.fget]
    elif is_a(value, weakref.ref):
        targets = [value()]
    elif is_a(value, functools._lru_cache_wrapper):
        # The function and its cached results, such as a network that is loaded on first use.
        targets = gc.get_referents(value)
    else:
        targets = [type(value)]
    return [("", each) for each in targets]


def _names_in(code: types.CodeType) -> list[str]:
    """Return the globals and attributes that code names, in nested functions too."""
    names = list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names += _names_in(constant)
    return names


def _is_library(module: object) -> bool:
    return _package(module) in _LIBRARIES


def _package(module: object) -> str:
    return str(module).partition(".")[0]
