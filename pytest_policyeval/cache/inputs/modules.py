"""Finding the project's modules that some code imports, at any depth, without running them."""

import ast
import hashlib
import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from functools import lru_cache
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import NamedTuple

from pytest_policyeval.base.project_code import file_of, is_project_file

from .files import Files, NotCached, Signature, signature

_DOTTED = re.compile(r"[^\W\d]\w*(\.\w+)*")


class _Import(NamedTuple):
    # The number of leading dots, which is 0 for an absolute import.
    level: int
    # A dotted name, whose last part may be a member of the module before it.
    name: str


class _Parsed(NamedTuple):
    sha256: str
    imports: frozenset[_Import]
    words: frozenset[str]


def imported_modules() -> dict[str, ModuleType]:
    """Return the project's modules that are already imported, by file."""
    modules = {}
    for module in list(sys.modules.values()):
        if file := file_of(module):
            modules[os.path.abspath(file)] = module
    return modules


def files_of_name(name: str, beside: str | None = None) -> Iterator[str]:
    """Yield the project's files that importing a dotted name would run.

    Args:
        name: An absolute module name.
        beside: A folder to search if the name is not on `sys.path`.
    """
    top, *rest = name.split(".")
    module = sys.modules.get(top)
    if module is not None:
        file = file_of(module)
        folders = getattr(module, "__path__", None)
    else:
        spec = _find_spec(top, beside)
        if spec is None:
            return
        file = spec.origin if spec.has_location else None
        folders = spec.submodule_search_locations
    if file and is_project_file(file):
        yield file
    project_folders = [folder for folder in folders or () if is_project_file(folder + os.sep)]
    yield from _submodule_files(project_folders, rest)


def _find_spec(name: str, beside: str | None) -> ModuleSpec | None:
    try:
        spec = importlib.util.find_spec(name)
        if spec is None and beside:
            spec = PathFinder.find_spec(name, [beside])
    except (ImportError, ValueError):
        return None
    return spec


def _submodule_files(folders: list[str], parts: list[str]) -> Iterator[str]:
    """Follow the parts of a dotted name down from a package's folders, and yield each file."""
    for part in parts:
        if not folders:
            return
        spec = PathFinder.find_spec(part, folders)
        if spec is not None and spec.has_location and spec.origin:
            yield spec.origin
        subfolders = [os.path.join(folder, part) for folder in folders]
        folders = [folder for folder in subfolders if os.path.isdir(folder)]


class Modules:
    """A set of the project's modules, with everything of the project's that they import.

    Attributes:
        hashes: A hash of each file, which ignores comments and layout.
        words: The modules' string constants that could name an environment variable.
    """

    def __init__(self, files: Files) -> None:
        self._files = files
        self.hashes: dict[str, str] = {}
        self.words: set[str] = set()

    def add(self, file: str) -> None:
        """Add a module's file, and the files that importing it could run."""
        waiting = [file]
        while waiting:
            path = os.path.abspath(waiting.pop())
            if path not in self.hashes:
                waiting += self._add_one(path)

    def _add_one(self, path: str) -> list[str]:
        """Hash one file, and return the files that it leads to."""
        imported = self._files.as_imported(path)
        if not path.endswith(".py"):
            self.hashes[path] = self._files.content(path)
            return []
        parsed = _parse(path, imported)
        self.hashes[path] = parsed.sha256
        if signature(path) != imported:
            raise NotCached(f"{self._files.shown(path)} changed during the run")
        self.words |= parsed.words
        files = list(_package_files(path))
        for statement in parsed.imports:
            files += _imported_files(statement, os.path.dirname(path))
        return files


def _package_files(path: str) -> Iterator[str]:
    """Yield the `__init__.py` beside a module, and for an `__init__.py`, also the one above."""
    folder = os.path.dirname(path)
    package = os.path.join(folder, "__init__.py")
    if os.path.isfile(package):
        yield package
    parent = os.path.join(os.path.dirname(folder), "__init__.py")
    if path == package and os.path.isfile(parent):
        yield parent


def _imported_files(statement: _Import, folder: str) -> Iterator[str]:
    """Return the project's files that an import runs, from a module in `folder`."""
    if statement.level == 0:
        return files_of_name(statement.name, folder)
    parents = [".."] * (statement.level - 1)
    package = os.path.normpath(os.path.join(folder, *parents))
    return _submodule_files([package], statement.name.split("."))


@lru_cache(maxsize=4096)
def _parse(file: str, _: Signature) -> _Parsed:
    """Read a module's imports and strings. The signature is only there to invalidate the memo."""
    with open(file, "rb") as opened:
        source = opened.read()
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        # Such a file can only be imported in a branch that is never taken.
        return _Parsed(hashlib.sha256(source).hexdigest(), frozenset(), frozenset())
    imports: set[_Import] = set()
    words: set[str] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports.update(_Import(0, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            prefix = f"{node.module}." if node.module else ""
            imports.update(_Import(node.level, prefix + alias.name) for alias in node.names)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and _DOTTED.fullmatch(node.value):
            words.add(node.value)
    sha256 = hashlib.sha256(ast.dump(tree).encode(errors="backslashreplace")).hexdigest()
    return _Parsed(sha256, frozenset(imports), frozenset(words))
