"""Tells settings from running state, among the attributes of classes and modules, by how the code uses them."""

import ast
import inspect
from typing import Any

MUTATING = ("add", "append", "clear", "extend", "insert", "pop", "remove", "setdefault", "update")
_LISTING = ("dir", "vars", "getmembers", "__dict__")


class AttributeUses:
    """Collects the names of the attributes that some code reads, and of those that it changes as it runs."""

    def __init__(self) -> None:
        self._read: set[str] = set()
        # The names of an owner and of its attribute, since `body.wind = config.wind` changes only one of the two.
        self._written: set[tuple[str, str]] = set()
        self._reads_any = False

    def add(self, code: Any, tree: ast.AST) -> None:
        """Take in a class or a function, and its syntax tree."""
        for node in ast.walk(tree):
            match node:
                case ast.Name(id=name) | ast.Attribute(attr=name) if name in _LISTING:
                    self._reads_any = True
                case ast.Call(func=ast.Name(id="getattr"), args=[_, key, *_]) if not isinstance(key, ast.Constant):
                    self._reads_any = True
                case ast.Attribute(attr=name) | ast.Constant(value=str(name)):
                    self._read.add(name)
            if written := _written_by(node):
                self._written.update((owner, written.attr) for owner in _owner_names(written.value, code))

    def reads(self, name: str) -> bool:
        return self._reads_any or name in self._read

    def writes(self, holder: Any, name: str) -> bool:
        """Say whether the code changes an attribute of this class, function or module."""
        return any((owner, name) in self._written for owner in _names_of(holder))


def _written_by(node: ast.AST) -> ast.Attribute | None:
    match node:
        case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()):
            # That sets the object's own attribute, and leaves the class's.
            return None
        case ast.Attribute(ctx=ast.Store()):
            return node
        case ast.Subscript(value=ast.Attribute() as attribute, ctx=ast.Store()):
            return attribute
        case ast.Attribute(value=ast.Attribute() as attribute, attr=method) if method in MUTATING:
            return attribute
    return None


def _owner_names(owner: ast.expr, code: Any) -> list[str]:
    """Return the names of what an expression in `code` may stand for."""
    match owner:
        case ast.Name(id="self" | "cls") | ast.Attribute(attr="__class__") | ast.Call(func=ast.Name(id="type")):
            if inspect.isclass(code):
                return _names_of(code)
            return list(code.__qualname__.split(".")[-2:-1])
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return [name]
    return []


def _names_of(holder: Any) -> list[str]:
    """Return its own name. A class also goes by its bases', whose methods may change its attributes."""
    if inspect.isclass(holder):
        return [base.__name__ for base in holder.__mro__ if base is not object]
    return [holder.__name__.rpartition(".")[2]]
