"""Finds the values that a piece of source code names."""

import ast
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from typing import Any


def named_values(
    tree: ast.AST, namespace: Mapping[str, Any], is_project_module: Callable[[Any], bool]
) -> Iterator[tuple[str, Any]]:
    """Yield the module-level names that the code reads, and the members it reads of project modules.

    A module is itself yielded only where the code passes it on whole.
    """
    if isinstance(tree, ast.ClassDef):
        # Each method has local names of its own, and the class body has none that hide the
        # module's.
        for part in (*tree.bases, *tree.body):
            yield from named_values(part, namespace, is_project_module)
        return
    nodes = list(ast.walk(tree))
    local = {node.arg for node in nodes if isinstance(node, ast.arg)}
    if not isinstance(tree, ast.Assign | ast.AnnAssign):
        local |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    namespace = {**namespace, **_imported(nodes, namespace.get("__package__"))}

    def resolve(node: ast.AST) -> Any:
        if isinstance(node, ast.Name):
            if node.id in local or node.id.startswith("__"):
                return None
            return namespace.get(node.id)
        if isinstance(node, ast.Attribute):
            owner = resolve(node.value)
            if is_project_module(owner):
                return getattr(owner, node.attr, None)
        return None

    owners = {node.value for node in nodes if isinstance(node, ast.Attribute)}
    for node in nodes:
        value = resolve(node)
        if value is not None and not (node in owners and inspect.ismodule(value)):
            yield ast.unparse(node), value


def _imported(nodes: list[ast.AST], package: str | None) -> dict[str, Any]:
    """Return the names that the import statements inside a function would bind."""
    names: dict[str, Any] = {}
    for node in nodes:
        # An import in a branch that this task never takes may well fail.
        with suppress(Exception):
            if isinstance(node, ast.ImportFrom):
                module = import_module("." * node.level + (node.module or ""), package)
                names |= {alias.asname or alias.name: getattr(module, alias.name) for alias in node.names}
            elif isinstance(node, ast.Import):
                names |= {alias.asname or alias.name: import_module(alias.name) for alias in node.names}
    return names
