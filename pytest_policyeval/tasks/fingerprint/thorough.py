"""Hashes what a stamp leaves out. A stamp's hashes cannot change, but a stored baseline needs to miss less."""

import ast
import inspect
import logging
import os
from collections import defaultdict
from collections.abc import Mapping
from enum import Enum
from functools import cached_property
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np

from pytest_policyeval.base.package import PACKAGE_FOLDER
from pytest_policyeval.base.project_code import is_project_class, is_project_file, is_project_package_or_module
from pytest_policyeval.tasks.objects.graph import CONTAINERS, SCALARS, is_tensor, slot_values

from .attribute_uses import AttributeUses
from .code import CodeReader, has_source, is_code, short_hash
from .names import ThoroughNameFinder

_ANY_DEPTH = 1_000
_LONGEST_KEPT = 200
# A task's model has a hash of its own.
_NO_SETTINGS = ("model", "pytestmark")


class ThoroughReader(CodeReader):
    """Also reads defaults, closures, methods' objects and containers of any depth, and notes what it cannot read."""

    _names = ThoroughNameFinder()

    def __init__(self) -> None:
        super().__init__()
        #: The names of the functions, and of the libraries' classes, whose content it could not read.
        self.unseen: set[str] = set()
        self._texts: dict[str, list[str]] = {}
        # Each container is read once. Holding it keeps its id from being used again.
        self._containers: dict[int, tuple[object, str]] = {}
        self._functions: set[object] = set()
        self._classes: set[type] = set()
        self._uses = AttributeUses()
        # Those around the project's code, wherever the run started. Each checkout may give them other names.
        self._folders = {Path.cwd(), *Path.cwd().parents}
        # The project's classes and functions, and its modules that are passed on whole, with their kept attributes.
        self._holders: dict[Any, set[str]] = {}

    def keep(self, name: str, value: Any) -> None:
        """Keep every value of a name, since two modules or two closures may each have their own."""
        text = self.describe(value)
        texts = self._texts.setdefault(name, [])
        texts.append(text)
        self.constants[name] = text if len(set(texts)) == 1 else self.describe(" / ".join(texts))

    def read(self, thing: Any) -> None:
        super().read(thing)
        if not inspect.isclass(thing):
            self._read_bound_values(thing)
            return
        for member in vars(thing).values():
            self._read_bound_values(member)
        if is_project_class(thing):
            self._holders.setdefault(thing, set())
        if thing not in self._classes:
            self._classes.add(thing)
            self._read_methods_if_sourceless(thing)

    def _read_methods_if_sourceless(self, cls: type) -> None:
        """Read a class from a notebook, or from a module loaded by its path, whose methods still know their source."""
        methods = list(filter(inspect.isfunction, map(function_of, vars(cls).values())))
        if not methods or cls.__name__ in self.code:
            return
        self.unseen.add(f"the source of {cls.__name__}")
        for method in methods:
            super().read(method)

    def _read_bound_values(self, member: Any) -> None:
        """Keep the values that a function was given when it was made, which its source does not show."""
        function = function_of(member)
        if not inspect.isfunction(function) or function in self._functions:
            return
        self._functions.add(function)
        self._read_bound_values(getattr(function, "__wrapped__", None))
        file = function.__code__.co_filename
        # A dataclass's own methods have no file either, and its class says what they do.
        if file.startswith("<") and not has_source(function) and not function.__name__.startswith("__"):
            self.unseen.add(f"the source of {function.__name__}")
        if not is_project_file(file):
            return
        self._holders.setdefault(function, set())
        if function.__defaults__ or function.__kwdefaults__:
            self.keep(f"the defaults of {function.__name__}", (function.__defaults__, function.__kwdefaults__))
        for name, value in inspect.getclosurevars(function).nonlocals.items():
            self.keep(name, value)

    def _read_code(self, value: Any) -> str:
        name = super()._read_code(value)
        if not inspect.isroutine(value):
            return name
        self._read_bound_values(value)
        owner = getattr(value, "__self__", None)
        if owner is not None and not inspect.ismodule(owner):
            self.keep(f"the object of {name}", owner)
        return name

    def finish(self) -> None:
        """Keep the attributes of classes and modules that the code reads, which a later line may have set."""
        # Keeping one can bring in more code, which reads more.
        while waiting := self._unkept_attributes():
            for holder, name in waiting:
                self._holders[holder].add(name)
                self._keep_attribute(holder, name)

    def _unkept_attributes(self) -> list[tuple[Any, str]]:
        found = []
        for holder, kept in self._holders.items():
            names = [name for name in vars(holder) if not name.startswith("__") and name not in _NO_SETTINGS]
            found += [(holder, name) for name in names if name not in kept and self._uses.reads(name)]
        return found

    def _keep_attribute(self, holder: Any, name: str) -> None:
        value = function_of(vars(holder)[name])
        label = f"{holder.__name__}.{name}"
        # The class's source shows its own methods, and how it makes any object of a library.
        if inspect.isclass(holder) and (_is_method_of(holder, name, value) or not _is_readable(value)):
            return
        if self._uses.writes(holder, name):
            self.unseen.add(f"{label}, which the code changes")
        else:
            self.keep(label, value)

    def _read_names(self, thing: Any, tree: ast.AST) -> None:
        self._uses.add(thing, tree)
        self._folders.update(Path(inspect.getfile(thing)).parents)
        super()._read_names(thing, tree)

    def _note(self, name: str, value: Any) -> None:
        """Also keep a module that is passed on, and which function a name such as REDUCE stands for."""
        is_alias = is_code(value) and name.rpartition(".")[2] != getattr(value, "__name__", name)
        if is_alias or is_project_package_or_module(value):
            self.keep(name, value)
        else:
            super()._note(name, value)

    def _is_path(self, text: str) -> bool:
        """Tell a file's path, whose folders differ between machines, from a name such as /left/force."""
        if not os.path.isabs(text):
            return False
        path = PurePath(text)
        return bool(path.suffix) or os.path.isdir(PurePath(*path.parts[:2]))

    def _attributes_of(self, value: Any) -> Mapping[str, Any]:
        attributes = {**super()._attributes_of(value), **getattr(value, "__dict__", {}), **slot_values(value)}
        return {name: each for name, each in attributes.items() if not _is_cache(type(value), name)}

    def _text(self, value: Any, depth: int) -> str:
        if isinstance(value, (Enum, *CONTAINERS)) and is_project_class(type(value)):
            self.read(type(value))
        if isinstance(value, defaultdict):
            self.keep("the default of a dict", value.default_factory)
        if isinstance(value, str | PurePath) and os.path.isabs(value) and Path(value) in self._folders:
            return "the project's folder"
        return super()._text(value, _ANY_DEPTH)

    def _container_text(self, value: Any, depth: int) -> str:
        if id(value) not in self._containers:
            # This stands for it where it holds itself.
            self._containers[id(value)] = (value, type(value).__name__)
            text = super()._container_text(value, depth)
            if len(text) > _LONGEST_KEPT:
                text = "#" + short_hash(text.encode(errors="replace"))
            self._containers[id(value)] = (value, text)
        return self._containers[id(value)][1]

    def _opaque_text(self, value: Any) -> str:
        if is_project_package_or_module(value):
            self._holders.setdefault(value, set())
            return str(value.__name__)
        is_ours = type(value).__module__.partition(".")[0] == PACKAGE_FOLDER.name
        if not (is_ours or inspect.ismodule(value) or isinstance(value, logging.Logger)):
            self.unseen.add(f"the content of its {type(value).__name__}")
        return super()._opaque_text(value)


def function_of(member: Any) -> Any:
    """Return the function behind a method or a property, and anything else as it is."""
    if isinstance(member, property):
        return member.fget
    if isinstance(member, cached_property):
        return member.func
    return getattr(member, "__func__", member)


def _is_method_of(cls: type, name: str, value: Any) -> bool:
    return inspect.isfunction(value) and value.__qualname__ == f"{cls.__qualname__}.{name}"


def _is_readable(value: Any) -> bool:
    """Return whether a value is data or code, and not an object of a library."""
    kinds = (*SCALARS, *CONTAINERS, np.ndarray, SimpleNamespace, PurePath)
    return isinstance(value, kinds) or is_tensor(value) or is_code(value) or is_project_class(type(value))


def _is_cache(cls: type, name: str) -> bool:
    return isinstance(getattr(cls, name, None), cached_property) or name == "_attrs_cached_hash"
