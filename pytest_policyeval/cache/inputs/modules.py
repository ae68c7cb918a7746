"""The project's modules that some code imports, in any place and at any depth, found without running them."""

import ast
import hashlib
import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from importlib.machinery import PathFinder
from types import ModuleType
from typing import NamedTuple

from pytest_policyeval.base.project_code import file_of, is_project_file

from .files import Files, NotCached, Signature, signature

_DOTTED = re.compile(r"[^\W\d]\w*(\.\w+)*")


class _Parsed(NamedTuple):
    sha256: str
    # (leading dots, dotted name). The name's last part may be a member of the module before it.
    imports: frozenset[tuple[int, str]]
    words: frozenset[str]


def imported_modules() -> dict[str, ModuleType]:
    """Those of the project's, by file."""
    return {os.path.abspath(file): module for module in list(sys.modules.values()) if (file := file_of(module))}


def files_of_name(name: str, beside: str | None = None) -> Iterator[str]:
    """The project's files that importing a dotted name would run."""
    top = name.partition(".")[0]
    if (module := sys.modules.get(top)) is not None:
        file, folders = file_of(module), getattr(module, "__path__", None)
    else:
        spec = None
        with suppress(ImportError, ValueError):
            spec = importlib.util.find_spec(top) or (PathFinder.find_spec(top, [beside]) if beside else None)
        if spec is None:
            return
        file, folders = spec.origin if spec.has_location else None, spec.submodule_search_locations
    if file and is_project_file(file):
        yield file
    yield from _below([each for each in folders or () if is_project_file(each + os.sep)], name.split(".")[1:])


def _below(folders: list[str], parts: list[str]) -> Iterator[str]:
    for part in parts:
        found = [os.path.join(folder, part) for folder in folders]
        spec = PathFinder.find_spec(part, folders) if folders else None
        if spec is not None and spec.has_location and spec.origin:
            yield spec.origin
        folders = [each for each in found if os.path.isdir(each)]


class Modules:
    def __init__(self, files: Files) -> None:
        self._files = files
        #: File -> a hash that ignores comments and layout.
        self.hashes: dict[str, str] = {}
        #: Their string constants that could name an environment variable.
        self.words: set[str] = set()

    def add(self, file: str) -> None:
        waiting = [file]
        while waiting:
            if (file := os.path.abspath(waiting.pop())) in self.hashes:
                continue
            found = self._files.as_imported(file)
            if not file.endswith(".py"):
                self.hashes[file] = self._files.content(file)
                continue
            self.hashes[file], imports, words = _parse(file, found)
            if signature(file) != found:
                raise NotCached(f"{self._files.shown(file)} changed during the run")
            self.words |= words
            folder = os.path.dirname(file)
            if os.path.isfile(package := os.path.join(folder, "__init__.py")):
                waiting.append(package)
            if os.path.isfile(parent := os.path.join(os.path.dirname(folder), "__init__.py")) and file == package:
                waiting.append(parent)
            for dots, name in imports:
                if dots:
                    waiting += _below([os.path.normpath(os.path.join(folder, *[".."] * (dots - 1)))], name.split("."))
                else:
                    waiting += files_of_name(name, folder)


@lru_cache(maxsize=4096)
def _parse(file: str, _: Signature) -> _Parsed:
    with open(file, "rb") as opened:
        source = opened.read()
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        # It is imported only in a branch that is never taken.
        return _Parsed(hashlib.sha256(source).hexdigest(), frozenset(), frozenset())
    imports, words = set(), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports |= {(0, each.name) for each in node.names}
        elif isinstance(node, ast.ImportFrom):
            imports |= {(node.level, ".".join(filter(None, (node.module, each.name)))) for each in node.names}
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and _DOTTED.fullmatch(node.value):
            words.add(node.value)
    sha256 = hashlib.sha256(ast.dump(tree).encode(errors="backslashreplace")).hexdigest()
    return _Parsed(sha256, frozenset(imports), frozenset(words))
