"""Hashes code and values, ignoring comments, docstrings, layout and the project's location."""

import ast
import dataclasses
import enum
import functools
import hashlib
import inspect
import os
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from .names import NameFinder, is_project_code

_DEPTH = 4
_LONGEST_SHOWN = 40


def short_hash(content: bytes) -> str:
    """Return the first 16 hex digits of the SHA-256."""
    return hashlib.sha256(content).hexdigest()[:16]


class CodeReader:
    """Collects classes and functions, and the project's own helpers and constants that they name."""

    _names = NameFinder()

    def __init__(self) -> None:
        #: The hash of each class and function, by name.
        self.code: dict[str, str] = {}
        #: The module-level values that the code reads, by name, as `describe` gives them.
        self.constants: dict[str, str] = {}
        self._seen: set[int] = set()

    def read(self, thing: Any) -> None:
        """Hash a class or a function, and whatever it names in the project."""
        thing = inspect.unwrap(getattr(thing, "__func__", thing))
        if id(thing) in self._seen:
            return
        self._seen.add(id(thing))
        tree = syntax_of(thing)
        if tree is None:
            return
        # The key leaves out the module's name, which is __main__ in a training script.
        # Code with the same name shares one hash.
        text = self.code.get(thing.__name__, "") + ast.unparse(tree)
        self.code[thing.__name__] = short_hash(text.encode())
        if is_project_code(thing):
            self._read_names(thing, tree)

    def _read_names(self, thing: Any, tree: ast.AST) -> None:
        namespace = dict(getattr(thing, "__globals__", None) or vars(sys.modules[thing.__module__]))
        if inspect.isfunction(thing):
            namespace |= inspect.getclosurevars(thing).nonlocals
        for name, value in self._names.values(tree, namespace):
            self._note(name, value)

    def _note(self, name: str, value: Any) -> None:
        """Take in a value that the code names."""
        if is_code(value):
            self._read_code(value)
        elif not inspect.ismodule(value):
            self.keep(name, value)

    def keep(self, name: str, value: Any) -> None:
        """Add a value to the constants."""
        self.constants[name] = self.describe(value)

    def describe(self, value: Any) -> str:
        """Return a short value as text, and a long one as "#" and a hash."""
        text = self._text(value, _DEPTH)
        if len(text) <= _LONGEST_SHOWN:
            return text
        return "#" + short_hash(text.encode(errors="replace"))

    def _read_code(self, value: Any) -> str:
        """Hash code if it is the project's or TorchScript, and return its name."""
        if _is_torchscript(value):
            self.code[value.name] = short_hash(value.code.encode())
            return str(value.name)
        if is_project_code(inspect.unwrap(value)):
            self.read(value)
        return str(value.__name__)

    def _text(self, value: Any, depth: int) -> str:
        """Return a text for `value` that looks `depth` levels into containers."""
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, os.PathLike) or (isinstance(value, str) and self._is_path(value)):
            return os.path.basename(value)
        if value is None or isinstance(value, int | float | str | bytes | enum.Enum | range | slice):
            return repr(value)
        if is_code(value):
            return self._read_code(value)
        if isinstance(value, functools.partial):
            value = (value.func, value.args, value.keywords)
        elif hasattr(value, "tolist"):
            return repr(value.tolist())
        if depth == 0:
            return type(value).__name__
        return self._container_text(value, depth)

    def _is_path(self, text: str) -> bool:
        return os.path.isabs(text)

    def _attributes_of(self, value: Any) -> Mapping[str, Any]:
        if dataclasses.is_dataclass(value):
            return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return getattr(value, "__dict__", {})

    def _container_text(self, value: Any, depth: int) -> str:
        if isinstance(value, Mapping):
            pairs = [f"{self._text(key, 0)}: {self._text(inner, depth - 1)}" for key, inner in value.items()]
            return "{" + ", ".join(sorted(pairs)) + "}"
        if isinstance(value, list | tuple | set | frozenset):
            items = [self._text(inner, depth - 1) for inner in value]
            if isinstance(value, set | frozenset):
                items.sort()
            return "[" + ", ".join(items) + "]"
        cls = type(value)
        if dataclasses.is_dataclass(value) or is_project_code(cls) or cls.__name__.endswith("Namespace"):
            return self._text(cls, 0) + self._text(self._attributes_of(value), depth)
        return self._opaque_text(value)

    def _opaque_text(self, value: Any) -> str:
        """Return a text for an object of a library, which is not looked into."""
        return type(value).__name__


def has_source(function: Any) -> bool:
    """Return whether the function's source can be read."""
    return syntax_of(function) is not None


def _is_torchscript(value: Any) -> bool:
    return type(value).__name__ == "ScriptFunction"


def is_code(value: Any) -> bool:
    """Return whether a value is a class or a function."""
    is_wrapper = callable(value) and inspect.isfunction(getattr(value, "__wrapped__", None))
    return is_wrapper or inspect.isclass(value) or inspect.isroutine(value) or _is_torchscript(value)


def syntax_of(thing: Any) -> ast.AST | None:
    """Return the syntax tree, or None if there is no source to read, as at an interactive prompt."""
    try:
        if thing.__name__ == "<lambda>":
            return _lambdas_on_line(thing)
        tree = _parse_definition(inspect.getsource(thing))
    except (OSError, TypeError, SyntaxError):
        return None
    _remove_docstrings(tree)
    return tree


def _lambdas_on_line(function: Any) -> ast.AST:
    """Return every lambda that starts on the function's line, as the line does not say which it is."""
    lines, _ = inspect.findsource(function)
    nodes = ast.walk(ast.parse("".join(lines)))
    line = function.__code__.co_firstlineno
    return ast.Tuple([node for node in nodes if isinstance(node, ast.Lambda) and node.lineno == line], ast.Load())


def _parse_definition(source: str) -> ast.AST:
    if not source[0].isspace():
        return ast.parse(source).body[0]
    # Dedenting would fail on a string or comment that starts at the margin.
    block = ast.parse(f"if True:\n{source}").body[0]
    assert isinstance(block, ast.If)
    return block.body[0]


def _remove_docstrings(tree: ast.AST) -> None:
    for node in ast.walk(tree):
        body = getattr(node, "body", None)
        if isinstance(body, list):
            body[:] = [statement for statement in body if not _is_bare_constant(statement)]


def _is_bare_constant(statement: ast.AST) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
