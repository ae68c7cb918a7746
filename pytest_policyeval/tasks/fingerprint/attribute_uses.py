"""Tells settings from running state, among the attributes of classes and modules, by how the code uses them."""

import ast

_MUTATING = ("add", "append", "clear", "extend", "insert", "pop", "remove", "setdefault", "update")
_LISTING = ("dir", "vars", "getmembers", "__dict__")


class AttributeUses:
    """Collects the names of the attributes that some code reads, and of those that it changes as it runs."""

    def __init__(self) -> None:
        self._read: set[str] = set()
        self._written: set[str] = set()
        self._reads_any = False

    def add(self, tree: ast.AST) -> None:
        for node in ast.walk(tree):
            match node:
                case ast.Name(id=name) | ast.Attribute(attr=name) if name in _LISTING:
                    self._reads_any = True
                case ast.Call(func=ast.Name(id="getattr"), args=[_, key, *_]) if not isinstance(key, ast.Constant):
                    self._reads_any = True
                case ast.Attribute(attr=name) | ast.Constant(value=str(name)):
                    self._read.add(name)
            if written := _written_by(node):
                self._written.add(written)

    def reads(self, name: str) -> bool:
        return self._reads_any or name in self._read

    def writes(self, name: str) -> bool:
        return name in self._written


def _written_by(node: ast.AST) -> str | None:
    match node:
        case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()):
            # That sets the object's own attribute, and leaves the class's.
            return None
        case ast.Attribute(attr=name, ctx=ast.Store()) | ast.Subscript(value=ast.Attribute(attr=name), ctx=ast.Store()):
            return name
        case ast.Attribute(value=ast.Attribute(attr=name), attr=method) if method in _MUTATING:
            return name
    return None
