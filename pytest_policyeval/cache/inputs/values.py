"""An exact hash of values in memory, with the code and the module-level values that they lead to.

A task's fingerprint rounds, shortens and skips, so that it can be compared between machines.
This hash may do none of that.
"""

import copyreg
import gc
import hashlib
import os
import random
import re
import socket
import sys
import types
import weakref
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

import mujoco
import numpy as np
import torch

from pytest_policyeval.base.formatting import utf8_path
from pytest_policyeval.base.project_code import file_of, is_project_file
from pytest_policyeval.policies.formats.checkpoint_file import CheckpointFile
from pytest_policyeval.tasks.mujoco_common.health import model_sha256, no_log_file

from .access_log import PER_WORKER
from .bytecode import global_names, import_project_modules, nested_code
from .files import Files, Signature, Unhashable, digest, signature
from .modules import Modules, files_of_name, imported_modules

_MAX_OBJECTS = 2_000_000
_MAX_PATH_LENGTH = 1024
_ENTRY_POINT = re.compile(r"([^\W\d][\w.]*)[:.](\w+)[\w./-]*")
_VERSION = re.compile(r"-v\d*$")
# Code that uses these can reach any module.
_IMPORTS_BY_NAME = {"import_module", "__import__", "spec_from_file_location", "run_path", "run_module"}
# Code that uses these can read any global of its module.
_READS_BY_NAME = {"globals", "eval", "exec"}
# These attributes are Python's and pytest's bookkeeping. A marker holds both policies, and
# neither belongs in the other side's key.
_BOOKKEEPING = {
    *("__dict__", "__weakref__", "__slotnames__", "__annotations__", "__firstlineno__", "_abc_impl", "pytestmark"),
    *("__dataclass_fields__", "__dataclass_params__", "__orig_bases__", "__parameters__", "_value2member_map_"),
}
# These are seeded for each batch, or are watched as they are read.
_SHARED: tuple[Any, ...] = (vars(random)["_inst"], vars(np.random.mtrand)["_rand"], os.environ, sys.modules)
_LRU_CACHE_TYPE: type = type(lru_cache(print))


class Hasher:
    """A hash of values, and of the code, files and environment variables that they lead to.

    Args:
        files: The memo of file hashes.
        compiled: A MuJoCo model's file that the caller already keys by what it compiles to.

    Attributes:
        signatures: After `finish`, the data files in the hash, with their signatures at the time.
    """

    def __init__(self, files: Files, *, compiled: str | None = None) -> None:
        self._files = files
        self._compiled = compiled
        self._modules = Modules(files)
        self._hash = hashlib.sha256()
        # This maps (id, strict) to the order of the visit and the value itself. Holding the value
        # keeps its id from being used again.
        self._seen: dict[tuple[int, bool], tuple[int, object]] = {}
        self._strict = True
        self._imports_by_name = False
        # For an error message, the global through which the current value was reached.
        self._reached_by = ""
        self._texts: set[str] = set()
        self._folders = {os.getcwd()}
        self.signatures: dict[str, Signature] = {}

    def add(self, what: str, value: object, *, strict: bool = True) -> None:
        """Add a value to the hash.

        Args:
            what: What an error message calls the value.
            value: Any object.
            strict: Whether a part that cannot be hashed is an error. If not, it counts as its type.
        """
        self._strict = strict
        self._reached_by = ""
        try:
            self._walk(value)
        except RecursionError:
            raise Unhashable(f"{what} is nested too deeply to be hashed") from None
        except _Opaque as error:
            raise Unhashable(f"{what} {self._reached_by or 'holds'} {error}, which cannot be hashed") from None

    def add_file(self, module: str) -> None:
        """Add a module's file, and the project's files that it imports."""
        self._modules.add(module)

    def finish(self) -> str:
        """Add what the values refer to by name, and return the hash."""
        if self._imports_by_name:
            modules = [module for _, module in sorted(imported_modules().items())]
            self.add("a module", modules, strict=False)
        self.add("an environment's registration", _registrations(self._texts))
        self.signatures = {path: signature(path) for path in self._named_data_files()}
        models = [path for path in self.signatures if path.endswith((".xml", ".urdf")) and path != self._compiled]
        return digest(
            self._hash.hexdigest(),
            {self._files.name(path): sha256 for path, sha256 in self._modules.hashes.items()},
            {self._files.name(path): self._files.content(path) for path in self.signatures},
            {self._files.name(path): _compiled_sha256(path) for path in models},
            self._named_variables(),
        )

    def _named_data_files(self) -> list[str]:
        """Return the project's files that any string could name. Compiled code opens files unseen."""
        named_folders = {text for text in self._texts if os.path.isabs(text) and os.path.isdir(text)}
        folders = self._folders | named_folders
        paths = set()
        for text in self._texts:
            if "." in text or os.sep in text:
                paths.add(os.path.abspath(os.path.expanduser(text)))
                paths.update(os.path.abspath(os.path.join(folder, text)) for folder in folders)
        paths.difference_update(self._modules.hashes)
        return [path for path in paths if os.path.isfile(path) and is_project_file(path)]

    def _named_variables(self) -> dict[str, str]:
        """Return the environment variables that the modules name, in full or by a prefix.

        What a module did with a variable as it was imported may not show in any value.
        """
        words = self._modules.words
        prefixes = tuple(word for word in words if word.endswith("_") and word.strip("_"))
        names = [name for name in os.environ if name in words or name.startswith(prefixes)]
        return {name: os.environ[name] for name in names if not PER_WORKER.match(name)}

    @property
    def places(self) -> list[str]:
        """The code's locations and the absolute paths that it holds, which decide what it opens."""
        return sorted({*self._modules.hashes, *self._folders, *filter(os.path.isabs, self._texts)})

    def _write(self, *parts: object) -> None:
        self._hash.update(ascii(parts).encode())

    def _walk(self, value: Any) -> None:
        """Hash any value. An object that was met before is hashed as a reference to that visit."""
        kind = type(value)
        if kind is int:
            # Python refuses to write a very large integer in decimal.
            self._write(hex(value))
        elif value is None or value is ... or kind in (bool, float, complex, range):
            self._write(value)
        elif kind is str:
            self._walk_text(value)
        elif kind in (bytes, bytearray):
            self._write(kind.__name__, hashlib.sha256(value).hexdigest())
        elif kind is tuple:
            self._walk_all("tuple", value)
        elif kind in (set, frozenset):
            self._walk_all("set", sorted(value, key=_sort_key))
        elif (seen := self._seen.get((id(value), self._strict))) is not None:
            self._write("again", seen[0])
        elif len(self._seen) > _MAX_OBJECTS:
            raise _Opaque(f"more than {_MAX_OBJECTS:,} objects")
        else:
            self._seen[id(value), self._strict] = (len(self._seen), value)
            self._walk_object(value)

    def _walk_all(self, label: str, values: Any) -> None:
        self._write(label, len(values))
        for value in values:
            self._walk(value)

    def _walk_text(self, text: str) -> None:
        self._write(self._files.name(text))
        if len(text) > _MAX_PATH_LENGTH or "\n" in text or "\0" in text:
            return
        self._texts.add(text)
        # A string may name code, as Gymnasium's entry points and some config files do.
        match = _ENTRY_POINT.fullmatch(text)
        if match is None:
            return
        module_name, member = match.groups()
        for file in files_of_name(f"{module_name}.{member}"):
            self._modules.add(file)
        module = sys.modules.get(module_name)
        if file_of(module):
            self._walk(vars(module).get(member))

    def _walk_object(self, value: Any) -> None:
        kind = type(value)
        if kind is list:
            self._walk_all("list", value)
        elif any(value is shared for shared in (*_SHARED, sys.stdout, sys.stderr)):
            self._write("shared")
        elif kind in (dict, types.MappingProxyType):
            self._walk_all("dict", list(value.items()))
        elif issubclass(kind, types.ModuleType):
            self._walk_module(value)
        elif issubclass(kind, type):
            self._walk_class(value)
        elif kind is types.FunctionType:
            self._walk_function(value)
        elif kind is types.CodeType:
            self._write(value.co_code, value.co_exceptiontable, value.co_names, value.co_varnames, value.co_argcount)
            self._walk_all("code", value.co_consts)
        elif (parts := _identifying_parts(value)) is not None:
            self._walk_all(kind.__name__, parts)
        else:
            self._walk_pickled_state(value)

    def _walk_pickled_state(self, value: Any) -> None:
        """Hash an object by the protocol that pickle and copy use."""
        kind = type(value)
        try:
            reduced = _reduce(value)
        except Exception:
            if self._strict or isinstance(value, socket.socket):
                name = f"{kind.__module__}.{kind.__qualname__}".replace("builtins.", "")
                raise _Opaque(f"a {name}") from None
            reduced = None
            if kind is torch.ScriptModule:
                # TorchScript keeps its code and weights out of Python's sight.
                reduced = value.save_to_buffer()
        self._walk_all("object", (kind, reduced))
        if isinstance(reduced, str):
            # Pickle would store only this global name.
            self._write(getattr(value, "__module__", None))
            self._walk(getattr(value, "__wrapped__", None))
        # A class may leave attributes out of its pickled state, as Gymnasium's environments do.
        if reduced is None or any(file_of(sys.modules.get(cls.__module__)) for cls in kind.__mro__):
            self._walk(getattr(value, "__dict__", None))

    def _walk_module(self, module: types.ModuleType) -> None:
        """Hash a module that is passed around as a value. Any of its members might be read."""
        self._write("module", module.__name__)
        if file := file_of(module):
            self._modules.add(file)
            self._walk_members(vars(module))
        elif not _is_installed(module):
            self._walk_members(vars(module))

    def _walk_members(self, namespace: dict[str, Any]) -> None:
        """Hash a whole namespace leniently, since most of its members may never be read."""
        strict = self._strict
        self._strict = False
        names = [name for name in namespace if not name.startswith(("__", "@")) and name not in _BOOKKEEPING]
        self._walk_all("members", [(name, namespace[name]) for name in sorted(names)])
        self._strict = strict

    def _walk_class(self, cls: type) -> None:
        self._write("class", cls.__module__, cls.__qualname__)
        module = sys.modules.get(cls.__module__)
        if file := file_of(module):
            self._modules.add(file)
        elif _is_installed(module) and (has_name(module, cls) or not _is_written_in_python(cls)):
            # A library's class is identified by its name.
            return
        self._walk_all("bases", (type(cls), *cls.__bases__))
        self._walk_all("members", [(name, value) for name, value in vars(cls).items() if name not in _BOOKKEEPING])

    def _walk_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        namespace = function.__globals__
        self._write("function", function.__module__, function.__qualname__)
        file = namespace.get("__file__") or code.co_filename
        is_project_code = is_project_file(file) or namespace.get("__name__") in ("__main__", None)
        strict = self._strict
        if is_project_code:
            if os.path.isfile(file) and is_project_file(file):
                self._modules.add(file)
                self._folders.add(os.path.dirname(os.path.abspath(file)))
            self._walk(code)
            self._walk_globals(function)
        elif has_name(sys.modules.get(function.__module__), function):
            # A library's function is identified by its name.
            return
        else:
            # A library's decorator or factory made this function, so hash what it was given.
            self._write(code.co_firstlineno)
            self._strict = False
        self._walk_all("bound", (function.__defaults__, function.__kwdefaults__))
        self._walk_all("attributes", [pair for pair in vars(function).items() if pair[0] not in _BOOKKEEPING])
        for cell in function.__closure__ or ():
            try:
                contents = cell.cell_contents
            except ValueError:
                contents = "empty cell"
            self._walk(contents)
        self._strict = strict

    def _walk_globals(self, function: types.FunctionType) -> None:
        """Hash the module-level values that a function can read."""
        namespace = function.__globals__
        codes = list(nested_code(function.__code__))
        loaded_globals = {name for code in codes for name in global_names(code)}
        # These include attribute names, so they cover whatever is read from another module.
        all_names = {name for code in codes for name in code.co_names}
        if all_names & _IMPORTS_BY_NAME or {"sys", "modules"} <= all_names:
            self._imports_by_name = True
        if loaded_globals & _READS_BY_NAME:
            self._walk_members(namespace)

        # Each entry is a namespace and the names to read from it. The loop below adds more.
        pending = [(namespace, loaded_globals)]
        for code in codes:
            for module in import_project_modules(code, namespace.get("__package__")):
                pending.append((vars(module), all_names))
        queued_modules = set()
        for members, names in pending:
            for name in sorted(names):
                if name not in members or name in ("__builtins__", "pytestmark"):
                    continue
                value = members[name]
                outer = self._reached_by
                self._reached_by = f"reads {name}, with"
                self._walk_all("global", (name, value))
                self._reached_by = outer
                # A module was hashed leniently, but the members that the code names need a full hash.
                if file_of(value) and id(value) not in queued_modules:
                    queued_modules.add(id(value))
                    pending.append((vars(value), all_names))


class _Opaque(Exception):
    """A value's state cannot be read. The message names the value."""


def _reduce(value: Any) -> Any:
    """Return what pickle would store for a value, with its iterators read into lists."""
    reducer = copyreg.dispatch_table.get(type(value))
    if reducer:
        reduced: Any = reducer(value)
    else:
        reduced = value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return reduced
    # Items 3 and 4 iterate over the contents of a list and of a dict.
    contents = [list(items or ()) for items in reduced[3:5]]
    return [*reduced[:3], *contents, *reduced[5:]]


def _identifying_parts(value: Any) -> tuple[Any, ...] | None:
    """Return the parts to hash for a value that pickle refuses, or stores by address or in part.

    For any other value, return None.
    """
    kind = type(value)
    if issubclass(kind, torch.Tensor) and value.layout == torch.strided and not (value.is_quantized or value.is_meta):
        flat = value.detach().cpu().resolve_conj().contiguous().reshape(-1).view(torch.uint8).numpy()
        sha256 = hashlib.sha256(flat.data).hexdigest()
        return kind, str(value.dtype), tuple(value.shape), value.device.type, sha256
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
    if kind is _LRU_CACHE_TYPE:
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
    """Return the registrations of the Gymnasium ids among the texts.

    Every version is included, because an id may leave its version out.
    """
    registry = getattr(sys.modules.get("gymnasium"), "registry", {})
    names = set()
    for text in texts:
        # A full id is module:namespace/name-v0.
        versioned_name = text.rpartition(":")[2].rpartition("/")[2]
        names.add(_VERSION.sub("", versioned_name))
    return [spec for _, spec in sorted(registry.items()) if spec.name in names]


def _compiled_sha256(path: str) -> str | None:
    """Hash a MuJoCo model with its includes and meshes. Return None if the file is not a model."""
    with suppress(ValueError, mujoco.FatalError), no_log_file():
        return model_sha256(mujoco.MjModel.from_xml_path(utf8_path(path)))
    return None


def _sort_key(member: object) -> str:
    """Order the members of a set, whose own order changes from one process to the next."""
    if isinstance(member, frozenset):
        return repr(sorted(map(_sort_key, member)))
    return repr(member)


def _is_installed(module: types.ModuleType | None) -> bool:
    """Return whether a module is a library's, and was not made at run time or in a notebook."""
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
    """Return whether looking up a class's or function's name in the module finds that very object."""
    for part in thing.__qualname__.split("."):
        module = getattr(module, part, None)
    return getattr(module, "__func__", module) is thing
