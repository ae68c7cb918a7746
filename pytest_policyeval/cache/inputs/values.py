"""An exact hash of live values, with the code and the module-level values that they lead to.

A task's fingerprint rounds, shortens and skips, so that it can be compared between machines. This may do none of that.
"""

import copyreg
import dis
import gc
import hashlib
import os
import random
import re
import socket
import sys
import types
import weakref
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, lru_cache
from importlib import import_module
from importlib.util import resolve_name
from typing import Any

import mujoco
import numpy as np
import torch

from pytest_policyeval.base.formatting import utf8_path
from pytest_policyeval.base.project_code import file_of, is_project_file
from pytest_policyeval.policies.formats.checkpoint_file import CheckpointFile
from pytest_policyeval.tasks.mujoco_common.health import model_sha256, no_log_file

from .access_log import PER_WORKER
from .files import Files, Signature, Unhashable, digest, signature
from .modules import Modules, files_of_name, imported_modules

_MOST_VALUES = 2_000_000
_LONGEST_PATH = 1024
_ENTRY_POINT = re.compile(r"([^\W\d][\w.]*)[:.](\w+)[\w./-]*")
_VERSION = re.compile(r"-v\d*$")
_IMPORTS_BY_NAME = {"import_module", "__import__", "spec_from_file_location", "run_path", "run_module"}
_READS_BY_NAME = {"globals", "eval", "exec"}
# Python's and pytest's bookkeeping. A marker holds the policies, which are no part of the other side's key.
_BOOKKEEPING = {
    *("__dict__", "__weakref__", "__slotnames__", "__annotations__", "__firstlineno__", "_abc_impl", "pytestmark"),
    *("__dataclass_fields__", "__dataclass_params__", "__orig_bases__", "__parameters__", "_value2member_map_"),
}
# These are seeded for each batch, or are watched as they are read.
_SHARED: tuple[Any, ...] = (vars(random)["_inst"], vars(np.random.mtrand)["_rand"], os.environ, sys.modules)
_MEMOIZED: type = type(lru_cache(print))


class Hasher:
    def __init__(self, files: Files, *, compiled: str | None = None) -> None:
        """`compiled` is a model's file that the caller keys by what it compiles to."""
        self._files = files
        self._compiled = compiled
        self._modules = Modules(files)
        self._hash = hashlib.sha256()
        # Holding each value keeps its id from being used again.
        self._seen: dict[tuple[int, bool], tuple[int, object]] = {}
        self._strict = True
        self._imports_by_name = False
        self._via = ""
        self._texts: set[str] = set()
        self._folders = {os.getcwd()}
        #: The data files that went into the hash, as they were then.
        self.signatures: dict[str, Signature] = {}

    def add(self, what: str, value: object, *, strict: bool = True) -> None:
        """Unless `strict`, a part that cannot be hashed counts as its type."""
        self._strict, self._via = strict, ""
        try:
            self._walk(value)
        except RecursionError:
            raise Unhashable(f"{what} is nested too deeply to be hashed") from None
        except _Opaque as error:
            raise Unhashable(f"{what} {self._via or 'holds'} {error}, which cannot be hashed") from None

    def add_file(self, module: str) -> None:
        self._modules.add(module)

    def finish(self) -> str:
        if self._imports_by_name:
            self.add("a module", [module for _, module in sorted(imported_modules().items())], strict=False)
        self.add("an environment's registration", _registrations(self._texts))
        # Compiled code opens files unseen, so whatever the code and the values name counts too.
        folders = self._folders | {text for text in self._texts if os.path.isabs(text) and os.path.isdir(text)}
        names = {text for text in self._texts if "." in text or os.sep in text}
        paths = {os.path.abspath(os.path.join(folder, name)) for folder in folders for name in names}
        paths |= {os.path.abspath(os.path.expanduser(name)) for name in names}
        self.signatures = {path: signature(path) for path in paths if os.path.isfile(path) and is_project_file(path)}
        for path in self._modules.hashes:
            self.signatures.pop(path, None)
        models = [path for path in self.signatures if path.endswith((".xml", ".urdf")) and path != self._compiled]
        # What a module did with a variable as it was imported may not show in any value.
        words = self._modules.words
        prefixes = tuple(word for word in words if word.endswith("_") and word.strip("_"))
        variables = (name for name in os.environ if name in words or name.startswith(prefixes))
        return digest(
            self._hash.hexdigest(),
            {self._files.name(path): sha256 for path, sha256 in self._modules.hashes.items()},
            {self._files.name(path): self._files.content(path) for path in self.signatures},
            {self._files.name(path): _compiled_sha256(path) for path in models},
            {name: os.environ[name] for name in variables if not PER_WORKER.match(name)},
        )

    @property
    def places(self) -> list[str]:
        """Where the code lies, and the paths that it holds: these decide which files it opens."""
        return sorted({*self._modules.hashes, *self._folders, *filter(os.path.isabs, self._texts)})

    def _put(self, *parts: object) -> None:
        self._hash.update(ascii(parts).encode())

    def _walk(self, value: Any) -> None:
        kind = type(value)
        if value is None or value is ... or kind in (bool, int, float, complex, range):
            self._put(hex(value) if kind is int else value)
        elif kind is str:
            self._text(value)
        elif kind in (bytes, bytearray):
            self._put(kind.__name__, hashlib.sha256(value).hexdigest())
        elif kind is tuple:
            self._each("tuple", value)
        elif kind in (set, frozenset):
            self._each("set", sorted(value, key=_order))
        elif (seen := self._seen.get((id(value), self._strict))) is not None:
            self._put("again", seen[0])
        elif len(self._seen) > _MOST_VALUES:
            raise _Opaque(f"more than {_MOST_VALUES:,} objects")
        else:
            self._seen[id(value), self._strict] = (len(self._seen), value)
            self._object(value)

    def _each(self, label: str, values: Any) -> None:
        self._put(label, len(values))
        for value in values:
            self._walk(value)

    def _text(self, text: str) -> None:
        self._put(self._files.name(text))
        if len(text) <= _LONGEST_PATH and "\n" not in text and "\0" not in text:
            self._texts.add(text)
            # Gymnasium's entry points, and their like in config files.
            if match := _ENTRY_POINT.fullmatch(text):
                for file in files_of_name(f"{match[1]}.{match[2]}"):
                    self._modules.add(file)
                if file_of(module := sys.modules.get(match[1])):
                    self._walk(vars(module).get(match[2]))

    def _object(self, value: Any) -> None:
        kind = type(value)
        if kind is list:
            self._each("list", value)
        elif any(value is each for each in _SHARED) or any(value is each for each in (sys.stdout, sys.stderr)):
            self._put("shared")
        elif kind in (dict, types.MappingProxyType):
            self._each("dict", list(value.items()))
        elif issubclass(kind, types.ModuleType):
            self._module(value)
        elif issubclass(kind, type):
            self._class(value)
        elif kind is types.FunctionType:
            self._function(value)
        elif kind is types.CodeType:
            self._put(value.co_code, value.co_exceptiontable, value.co_names, value.co_varnames, value.co_argcount)
            self._each("code", value.co_consts)
        elif (parts := _parts(value)) is not None:
            self._each(kind.__name__, parts)
        else:
            self._reduced(value)

    def _reduced(self, value: Any) -> None:
        """By the protocol that pickle and copy use."""
        kind = type(value)
        try:
            reducer = copyreg.dispatch_table.get(kind)
            reduced: Any = reducer(value) if reducer else value.__reduce_ex__(4)
            if not isinstance(reduced, str):
                reduced = [*reduced[:3], *(list(items or ()) for items in reduced[3:5]), *reduced[5:]]
        except Exception:
            if self._strict or isinstance(value, socket.socket):
                raise _Opaque(f"a {kind.__module__}.{kind.__qualname__}".replace("builtins.", "")) from None
            # TorchScript keeps its code and weights out of Python's sight.
            reduced = value.save_to_buffer() if kind is torch.ScriptModule else None
        self._each("object", (kind, reduced))
        if isinstance(reduced, str):
            self._put(getattr(value, "__module__", None))
            self._walk(getattr(value, "__wrapped__", None))
        # A class may leave attributes out of its pickled state, as Gymnasium's environments do.
        if reduced is None or any(file_of(sys.modules.get(cls.__module__)) for cls in kind.__mro__):
            self._walk(getattr(value, "__dict__", None))

    def _module(self, module: types.ModuleType) -> None:
        """There is no telling which members are read, of one that is passed around."""
        self._put("module", module.__name__)
        if file := file_of(module):
            self._modules.add(file)
            self._members(vars(module))
        elif not _is_installed(module):
            self._members(vars(module))

    def _members(self, namespace: dict[str, Any]) -> None:
        strict, self._strict = self._strict, False
        names = (name for name in namespace if not name.startswith(("__", "@")) and name not in _BOOKKEEPING)
        self._each("members", [(name, namespace[name]) for name in sorted(names)])
        self._strict = strict

    def _class(self, cls: type) -> None:
        self._put("class", cls.__module__, cls.__qualname__)
        module = sys.modules.get(cls.__module__)
        if file := file_of(module):
            self._modules.add(file)
        elif _is_installed(module) and (has_name(module, cls) or not _is_written_in_python(cls)):
            return
        self._each("bases", (type(cls), *cls.__bases__))
        self._each("members", [(name, value) for name, value in vars(cls).items() if name not in _BOOKKEEPING])

    def _function(self, function: types.FunctionType) -> None:
        code, scope = function.__code__, function.__globals__
        self._put("function", function.__module__, function.__qualname__)
        file = scope.get("__file__") or code.co_filename
        own = is_project_file(file) or scope.get("__name__") in ("__main__", None)
        strict = self._strict
        if own:
            if os.path.isfile(file) and is_project_file(file):
                self._modules.add(file)
                self._folders.add(os.path.dirname(os.path.abspath(file)))
            self._walk(code)
            self._globals(function)
        elif has_name(sys.modules.get(function.__module__), function):
            return
        else:
            # A library's decorator or factory: what matters is what it was given.
            self._put(code.co_firstlineno)
            self._strict = False
        self._each("bound", (function.__defaults__, function.__kwdefaults__))
        self._each("attributes", [pair for pair in vars(function).items() if pair[0] not in _BOOKKEEPING])
        for cell in function.__closure__ or ():
            try:
                contents = cell.cell_contents
            except ValueError:
                contents = "empty cell"
            self._walk(contents)
        self._strict = strict

    def _globals(self, function: types.FunctionType) -> None:
        scope, codes = function.__globals__, list(_codes(function.__code__))
        names = sorted({name for code in codes for name in code.co_names})
        self._imports_by_name |= bool(_IMPORTS_BY_NAME.intersection(names)) or {"sys", "modules"} <= set(names)
        if _READS_BY_NAME.intersection(name for code in codes for name in _global_names(code)):
            self._members(scope)
        spaces = [(scope, sorted({name for code in codes for name in _global_names(code)}))]
        for module in (module for code in codes for module in _import_inside(code, scope.get("__package__"))):
            spaces.append((vars(module), names))
        done = set()
        for space, wanted in spaces:
            for name in (name for name in wanted if name in space and name not in ("__builtins__", "pytestmark")):
                outer, self._via = self._via, f"reads {name}, with"
                self._each("global", (name, space[name]))
                self._via = outer
                # The members that the code names must be hashed in full.
                if file_of(space[name]) and id(space[name]) not in done:
                    done.add(id(space[name]))
                    spaces.append((vars(space[name]), names))


class _Opaque(Exception):
    """Names a value whose state cannot be read."""


def _parts(value: Any) -> tuple[Any, ...] | None:
    """What stands for a value that pickle refuses, or would describe by its address or not in full."""
    kind = type(value)
    if issubclass(kind, torch.Tensor) and value.layout == torch.strided and not (value.is_quantized or value.is_meta):
        flat = value.detach().cpu().resolve_conj().contiguous().reshape(-1).view(torch.uint8).numpy()
        return kind, str(value.dtype), tuple(value.shape), value.device.type, hashlib.sha256(flat.data).hexdigest()
    if kind is np.ndarray and not value.dtype.hasobject:
        return str(value.dtype), value.shape, value.flags.f_contiguous, value.tobytes()
    if issubclass(kind, os.PathLike) and kind.__module__.startswith("pathlib"):
        return (os.fspath(value),)
    if kind is CheckpointFile:
        return (value.path,)
    if kind is mujoco.MjModel:
        return (model_sha256(value),)
    if kind is mujoco.MjSpec:
        with suppress(ValueError):
            return (model_sha256(value.copy().compile()),)
    if kind is torch.jit.ScriptFunction:
        return (str(value.inlined_graph),)
    if kind is _MEMOIZED:
        # What it remembers may have come from a file that is never opened again.
        return value.__wrapped__, [part for part in gc.get_referents(value) if part is not vars(value)]
    if kind is types.MethodType:
        return value.__func__, value.__self__
    if kind in (staticmethod, classmethod):
        return (value.__func__,)
    if kind is property:
        return value.fget, value.fset
    if kind is cached_property:
        return (value.func,)
    if kind is weakref.ref:
        return (value(),)
    if kind in (types.MemberDescriptorType, types.GetSetDescriptorType):
        return (value.__name__,)
    if kind in (type({}.keys()), type({}.values()), type({}.items())):
        return tuple(value)
    return None


def _registrations(texts: set[str]) -> list[Any]:
    """Of the Gymnasium ids among the texts. Every version, because an id may leave its version out."""
    registry = getattr(sys.modules.get("gymnasium"), "registry", {})
    names = {_VERSION.sub("", text.rpartition(":")[2].rpartition("/")[2]) for text in texts}
    return [spec for _, spec in sorted(registry.items()) if spec.name in names]


def _compiled_sha256(path: str) -> str | None:
    """It covers the includes and the meshes. None for a file that is no model."""
    with suppress(ValueError, mujoco.FatalError), no_log_file():
        return model_sha256(mujoco.MjModel.from_xml_path(utf8_path(path)))
    return None


def _order(member: object) -> str:
    """A set's own order changes from one process to the next."""
    return repr(sorted(map(_order, member))) if isinstance(member, frozenset) else repr(member)


def _is_installed(module: types.ModuleType | None) -> bool:
    """Not one that was made at run time, or is a notebook's."""
    if module is None or module.__name__ == "__main__":
        return False
    top = sys.modules.get(module.__name__.partition(".")[0], module)
    origin = getattr(getattr(top, "__spec__", None), "origin", None)
    if origin is None:
        return any(not is_project_file(folder + os.sep) for folder in getattr(top, "__path__", ()))
    return origin in ("built-in", "frozen") or not is_project_file(origin)


def _is_written_in_python(cls: type) -> bool:
    return any(isinstance(member, types.FunctionType) for member in vars(cls).values())


def has_name(module: object, thing: Any) -> bool:
    """Whether its module and name say which it is."""
    for part in thing.__qualname__.split("."):
        module = getattr(module, part, None)
    return getattr(module, "__func__", module) is thing


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def _global_names(code: types.CodeType) -> list[str]:
    loads = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
    return [each.argval for each in dis.get_instructions(code) if each.opname in loads]


def _import_inside(code: types.CodeType, package: str | None) -> Iterator[types.ModuleType]:
    """The project's modules that a function imports. Their values count whether or not it has run yet."""
    steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname != "IMPORT_NAME":
            continue
        # An import in a branch that is never taken may well fail.
        with suppress(Exception):
            name = resolve_name("." * level.argval + step.argval, package)
            parts = name.split(".")
            parents = [".".join(parts[: count + 1]) for count in range(len(parts))]
            for each in (*parents, *(f"{name}.{member}" for member in members.argval or ())):
                with suppress(Exception):
                    if any(files_of_name(each)) and file_of(module := import_module(each)):
                        yield module
