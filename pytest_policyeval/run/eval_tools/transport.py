"""This module takes an EvalTool from the process that collected it to the one that runs it.

Classes and functions travel as references to their files, and are imported again at the other end.
Pickling them by value, as cloudpickle does, would bring along a remote worker's paths in `__file__`
and other globals, fail on a global such as a lock, and give one tool different bytes in each worker.
"""

import importlib.util
import inspect
import io
import os
import pickle
import sys
from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.base.path_mapping import moved
from pytest_policyeval.base.project_code import is_project_file
from pytest_policyeval.schema.plan import RunPlan


class ProjectRoots(NamedTuple):
    """The roots are the project's folder on a remote worker and on the controller."""

    worker: str
    controller: str


class PackedTool(NamedTuple):
    """A packed tool holds all that another process needs to build the tool again.

    Attributes:
        name: The metric's name, unless the tool gives its own.
        pickled: The class or instance, from `pickle_tool`.
        search_path: `sys.path` as collection left it. The controller's lacks the test folders.
        roots: The project's two folders, if the tool comes from a remote worker.
    """

    name: str
    pickled: bytes
    search_path: tuple[str, ...]
    roots: ProjectRoots | None = None


class _Reference(NamedTuple):
    """A reference says where a class or a function is defined."""

    module: str
    file: str
    qualname: str


def tool_class_name(tool: object) -> str:
    """Return the name of a tool's class. The tool may be that class or an instance of it."""
    if isinstance(tool, type):
        return tool.__name__
    return type(tool).__name__


def pickle_tool(tool: object) -> bytes:
    """Pickle a tool's class or instance, for `unpickle_tool`."""
    buffer = io.BytesIO()
    try:
        _Pickler(buffer).dump(tool)
    except Exception as error:
        raise PolicyEvalError(
            f"the tool {tool_class_name(tool)} cannot be sent to the process that runs it: {error}. "
            "Define its class at the top of a module, and keep only what can be pickled on an instance."
        ) from None
    return buffer.getvalue()


def unpickle_tool(tool: PackedTool) -> Any:
    """Return the class or instance that was packed. Call this inside `tool_environment`."""
    return _Unpickler(tool).load()


def with_tools_moved(plan: RunPlan, worker_root: str, controller_root: str) -> RunPlan:
    """Return a remote worker's plan, with tools that the controller builds from its own files."""
    roots = ProjectRoots(worker_root, controller_root)
    evaluations = []
    for evaluation in plan.evaluations:
        tools = tuple(_move_tool(tool, roots) for tool in evaluation.tools)
        evaluations.append(replace(evaluation, tools=tools))
    return replace(plan, evaluations=tuple(evaluations))


def _move_tool(pickled: bytes, roots: ProjectRoots) -> bytes:
    tool: PackedTool = pickle.loads(pickled)
    in_project = tuple(entry for entry in tool.search_path if Path(entry).is_relative_to(roots.worker))
    search_path = moved(in_project, roots.worker, roots.controller)
    return pickle.dumps(tool._replace(search_path=search_path, roots=roots))


@contextmanager
def tool_environment(search_path: Sequence[str]) -> Iterator[None]:
    """Make imports work as they did in the test file, and restore the working directory afterwards.

    Otherwise, a tool that changes directory would change where the leaderboard is written.
    """
    original = list(sys.path)
    sys.path[:] = dict.fromkeys([*search_path, *original])
    try:
        with chdir(os.curdir):
            yield
    finally:
        sys.path[:] = original


def import_file(name: str, file: str) -> ModuleType:
    """Return the module in a file, by an ordinary import if the name leads to that file.

    If the name belongs to a different module, underscores are appended until it is free.
    """
    name_is_taken = name in sys.modules
    origin = getattr(sys.modules.get(name), "__file__", None)
    if not name_is_taken:
        with suppress(ImportError):
            spec = importlib.util.find_spec(name)
            if spec is not None:
                name_is_taken = True
                origin = spec.origin

    if origin and os.path.realpath(origin) == os.path.realpath(file):
        return importlib.import_module(name)
    if name_is_taken:
        return import_file(f"{name}_", file)
    return _execute_file(name, file)


def _execute_file(name: str, file: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, file)
    if spec is None or spec.loader is None:
        raise PolicyEvalError(f"{file} is not a Python module.")
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


class _Pickler(pickle.Pickler):
    """This pickler records files too, as a test module's name may not be importable or unique."""

    def persistent_id(self, value: Any) -> tuple[str, ...] | None:
        if not (isinstance(value, type) or inspect.isfunction(value)):
            return None
        module = sys.modules.get(value.__module__)
        file = getattr(module, "__file__", None)
        if file is None:
            return None
        if _find_member(module, value.__qualname__) is not value:
            raise pickle.PicklingError(f"{value.__qualname__} cannot be imported from {value.__module__}")
        # A named tuple's class would need a reference of its own, without end.
        return tuple(_Reference(value.__module__, file, value.__qualname__))


class _Unpickler(pickle.Unpickler):
    """This unpickler imports what `_Pickler` referred to, from this machine's files."""

    def __init__(self, tool: PackedTool) -> None:
        super().__init__(io.BytesIO(tool.pickled))
        self._roots = tool.roots

    def persistent_load(self, persistent_id: tuple[str, ...]) -> object:
        reference = _Reference(*persistent_id)
        file = reference.file
        if self._roots is None:
            module = import_file(reference.module, file)
        elif Path(file).is_relative_to(self._roots.worker) and is_project_file(file):
            file = moved(file, self._roots.worker, self._roots.controller)
            module = import_file(reference.module, file)
        else:
            # A library may be installed anywhere on this machine.
            module = importlib.import_module(reference.module)
        member = _find_member(module, reference.qualname)
        if member is None:
            raise PolicyEvalError(f"{file} no longer defines {reference.qualname}.")
        return member


def _find_member(module: object, qualname: str) -> object:
    member = module
    for name in qualname.split("."):
        member = getattr(member, name, None)
    return member
