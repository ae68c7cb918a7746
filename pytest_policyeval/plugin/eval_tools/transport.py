"""Takes an EvalTool from the process that collected it to the one that runs it, perhaps on another machine."""

import importlib.util
import inspect
import io
import os
import pickle
import sys
from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager, suppress
from dataclasses import replace
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.plugin.path_mapping import moved
from pytest_policyeval.schema.plan import RunPlan


class Described(NamedTuple):
    # The metric's name, unless the tool gives one.
    name: str
    pickled: bytes
    # sys.path as collection left it. The controller's lacks the folders of the test files.
    search_path: tuple[str, ...]
    # From a remote worker: the project's folder there, and on the controller.
    move: tuple[str, str] | None = None


def with_tools_moved(plan: RunPlan, old: str, new: str) -> RunPlan:
    """A remote worker's plan, with tools that the controller builds from its own copy of the project."""

    def move(packed: bytes) -> bytes:
        tool: Described = pickle.loads(packed)
        own = (entry for entry in tool.search_path if Path(entry).is_relative_to(old))
        return pickle.dumps(tool._replace(search_path=moved(tuple(own), old, new), move=(old, new)))

    return replace(plan, evaluations=tuple(replace(e, tools=tuple(map(move, e.tools))) for e in plan.evaluations))


def class_name(tool: object) -> str:
    return (tool if isinstance(tool, type) else type(tool)).__name__


def pickled(tool: object) -> bytes:
    buffer = io.BytesIO()
    try:
        _Pickler(buffer).dump(tool)
    except Exception as error:
        raise PolicyEvalError(
            f"the tool {class_name(tool)} cannot be sent to the process that runs it: {error}. Define its class at "
            "the top of a module, and keep only what can be pickled on an instance."
        ) from None
    return buffer.getvalue()


class _Pickler(pickle.Pickler):
    """Names classes and functions by their file too: a test module's name alone may not be importable, or unique."""

    def persistent_id(self, thing: Any) -> tuple[str, str, str] | None:
        if not (isinstance(thing, type) or inspect.isfunction(thing)):
            return None
        module = sys.modules.get(thing.__module__)
        if (file := getattr(module, "__file__", None)) is None:
            return None
        if _member(module, thing.__qualname__) is not thing:
            raise pickle.PicklingError(f"{thing.__qualname__} cannot be imported from {thing.__module__}")
        return thing.__module__, file, thing.__qualname__


class _Unpickler(pickle.Unpickler):
    def __init__(self, described: Described) -> None:
        super().__init__(io.BytesIO(described.pickled))
        self._move = described.move

    def persistent_load(self, reference: tuple[str, str, str]) -> object:
        name, file, qualname = reference
        if self._move is None:
            module = module_in(name, file)
        elif Path(file).is_relative_to(self._move[0]) and "site-packages" not in file:
            module = module_in(name, file := moved(file, *self._move))
        else:
            module = importlib.import_module(name)
        if (found := _member(module, qualname)) is None:
            raise PolicyEvalError(f"{file} no longer defines {qualname}.")
        return found


def _member(module: object, qualname: str) -> object:
    return reduce(lambda holder, name: getattr(holder, name, None), qualname.split("."), module)


def module_in(name: str, file: str) -> ModuleType:
    """The module in this file: by its name where that leads to the file, and otherwise from the file itself."""
    taken, origin = name in sys.modules, getattr(sys.modules.get(name), "__file__", None)
    with suppress(ImportError):
        if not taken and (found := importlib.util.find_spec(name)) is not None:
            taken, origin = True, found.origin
    if origin and os.path.realpath(origin) == os.path.realpath(file):
        return importlib.import_module(name)
    if taken:
        return module_in(f"{name}_", file)
    spec = importlib.util.spec_from_file_location(name, file)
    if spec is None or spec.loader is None:
        raise PolicyEvalError(f"{file} is not a Python module.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


@contextmanager
def as_collected(search_path: Sequence[str]) -> Iterator[None]:
    """Imports work as they did in the test file, and a tool that changes folder does not move the leaderboard."""
    before = sys.path[:]
    sys.path[:] = dict.fromkeys([*search_path, *before])
    try:
        with chdir(os.curdir):
            yield
    finally:
        sys.path[:] = before


def unpickled(described: Described) -> Any:
    return _Unpickler(described).load()
