"""Hashes of code and values that ignore comments, docstrings, layout and where the project lies on disk."""

import ast
import dataclasses
import enum
import functools
import hashlib
import inspect
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from typing import Any

import numpy as np

from pytest_policyeval.base.project_code import is_project_file

_DEPTH = 4
_LONGEST_SHOWN = 40


def short_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


class CodeReader:
    """Collects classes and functions, and the project's own helpers and constants that they name."""

    def __init__(self) -> None:
        #: Name -> hash of its code.
        self.code: dict[str, str] = {}
        #: Name -> a module-level value that the code reads, as `describe` gives it.
        self.constants: dict[str, str] = {}
        self._seen: set[int] = set()

    def read(self, thing: Any) -> None:
        thing = inspect.unwrap(getattr(thing, "__func__", thing))
        if id(thing) in self._seen:
            return
        self._seen.add(id(thing))
        tree = _syntax(thing)
        if tree is None:
            return
        # Not the module's name, which is __main__ in a training script.
        self.code[thing.__name__] = short_hash((self.code.get(thing.__name__, "") + ast.unparse(tree)).encode())
        if not _is_project_code(thing):
            return
        scope = dict(getattr(thing, "__globals__", None) or vars(sys.modules[thing.__module__]))
        if inspect.isfunction(thing):
            scope |= inspect.getclosurevars(thing).nonlocals
        for name, value in _named_values(tree, scope):
            if _is_code(value):
                self._text(value, 0)
            elif not inspect.ismodule(value):
                self.constants[name] = self.describe(value)

    def describe(self, value: Any) -> str:
        """Short values as they are, and long ones as a hash."""
        text = self._text(value, _DEPTH)
        return text if len(text) <= _LONGEST_SHOWN else "#" + short_hash(text.encode(errors="replace"))

    def _text(self, value: Any, depth: int) -> str:
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, os.PathLike) or (isinstance(value, str) and os.path.isabs(value)):
            return os.path.basename(value)
        if value is None or isinstance(value, int | float | str | bytes | enum.Enum | range | slice):
            return repr(value)
        if type(value).__name__ == "ScriptFunction":
            self.code[value.name] = short_hash(value.code.encode())
            return str(value.name)
        if _is_code(value):
            if _is_project_code(inspect.unwrap(value)):
                self.read(value)
            return str(value.__name__)
        if isinstance(value, functools.partial):
            value = (value.func, value.args, value.keywords)
        elif hasattr(value, "tolist"):
            return repr(value.tolist())
        if depth and isinstance(value, Mapping):
            pairs = (f"{self._text(key, 0)}: {self._text(inner, depth - 1)}" for key, inner in value.items())
            return "{" + ", ".join(sorted(pairs)) + "}"
        if depth and isinstance(value, list | tuple | set | frozenset):
            parts = [self._text(inner, depth - 1) for inner in value]
            return "[" + ", ".join(parts if isinstance(value, list | tuple) else sorted(parts)) + "]"
        kind = type(value)
        if depth and dataclasses.is_dataclass(value):
            return self._text(kind, 0) + self._text(
                {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}, depth
            )
        if depth and (_is_project_code(kind) or kind.__name__.endswith("Namespace")):
            return self._text(kind, 0) + self._text(getattr(value, "__dict__", {}), depth)
        return kind.__name__


def _is_code(value: Any) -> bool:
    wrapped = callable(value) and inspect.isfunction(getattr(value, "__wrapped__", None))
    return wrapped or inspect.isclass(value) or inspect.isroutine(value) or type(value).__name__ == "ScriptFunction"


def _is_project_code(thing: Any) -> bool:
    try:
        file = inspect.getfile(thing)
    except (TypeError, OSError):
        return False
    return is_project_file(file)


def _syntax(thing: Any) -> ast.AST | None:
    """None where there is no source to read, as at an interactive prompt."""
    try:
        if thing.__name__ == "<lambda>":
            nodes = ast.walk(ast.parse("".join(inspect.findsource(thing)[0])))
            line = thing.__code__.co_firstlineno
            return ast.Tuple(
                [node for node in nodes if isinstance(node, ast.Lambda) and node.lineno == line], ast.Load()
            )
        source = inspect.getsource(thing)
        # Dedenting would fail on a string or comment that starts at the margin.
        tree = ast.parse(f"if True:\n{source}").body[0].body[0] if source[0].isspace() else ast.parse(source).body[0]  # type: ignore[attr-defined]
    except (OSError, TypeError, SyntaxError):
        return None
    for node in ast.walk(tree):
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [
                line for line in body if not (isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant))
            ]
    assert isinstance(tree, ast.AST)
    return tree


def _named_values(tree: ast.AST, scope: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The module-level names that the code reads, and the members that it reads of the project's modules."""
    if isinstance(tree, ast.ClassDef):
        # Each method has local names of its own, and the class body has none that hide the module's.
        for part in (*tree.bases, *tree.body):
            yield from _named_values(part, scope)
        return
    nodes = list(ast.walk(tree))
    local = {node.arg for node in nodes if isinstance(node, ast.arg)}
    if not isinstance(tree, ast.Assign | ast.AnnAssign):
        local |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    scope = {**scope, **_imported(nodes, scope.get("__package__"))}

    def resolve(node: ast.AST) -> Any:
        if isinstance(node, ast.Name):
            return None if node.id in local or node.id.startswith("__") else scope.get(node.id)
        if (
            isinstance(node, ast.Attribute)
            and inspect.ismodule(owner := resolve(node.value))
            and _is_project_code(owner)
        ):
            return getattr(owner, node.attr, None)
        return None

    for node in nodes:
        if (value := resolve(node)) is not None:
            yield ast.unparse(node), value


def _imported(nodes: list[ast.AST], package: str | None) -> dict[str, Any]:
    """What the import statements inside a function would bind."""
    names: dict[str, Any] = {}
    for node in nodes:
        # An import in a branch that this task never takes may well fail.
        with suppress(Exception):
            if isinstance(node, ast.ImportFrom):
                module = import_module("." * node.level + (node.module or ""), package)
                names |= {each.asname or each.name: getattr(module, each.name) for each in node.names}
            elif isinstance(node, ast.Import):
                names |= {each.asname or each.name: import_module(each.name) for each in node.names}
    return names
