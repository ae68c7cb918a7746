"""Finds the values that a piece of source code names."""

import ast
import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from typing import Any

from pytest_policyeval.base.project_code import is_project_file, is_project_package_or_module

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def is_project_code(thing: Any) -> bool:
    """Return whether a module, a class or a function is in one of the project's files."""
    try:
        file = inspect.getfile(thing)
    except (TypeError, OSError):
        return False
    return is_project_file(file)


class NameFinder:
    """Finds what a stamp holds. Finding more would make stored stamps read as changed."""

    def values(self, tree: ast.AST, namespace: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        """Yield the module-level names that the code reads, and the members it reads of project modules.

        A module is itself yielded only where the code passes it on whole.
        """
        if isinstance(tree, ast.ClassDef):
            # Each method has local names of its own, and the class body has none that hide the module's.
            for part in (*tree.bases, *tree.body):
                yield from self.values(part, namespace)
            return
        nodes = list(ast.walk(tree))
        local = self._local_names(tree)
        namespace = {**namespace, **self._imported(nodes, namespace.get("__package__"))}

        def resolve(node: ast.AST) -> Any:
            if isinstance(node, ast.Name):
                if node.id in local or node.id.startswith("__"):
                    return None
                return namespace.get(node.id)
            if isinstance(node, ast.Attribute):
                owner = resolve(node.value)
                if self._is_project_module(owner):
                    return getattr(owner, node.attr, None)
            return None

        owners = {node.value for node in nodes if isinstance(node, ast.Attribute)}
        for node in nodes:
            value = resolve(node)
            if value is not None and not (node in owners and inspect.ismodule(value)):
                yield ast.unparse(node), value

    def _local_names(self, tree: ast.AST) -> set[str]:
        nodes = list(ast.walk(tree))
        local = {node.arg for node in nodes if isinstance(node, ast.arg)}
        if not isinstance(tree, ast.Assign | ast.AnnAssign):
            local |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        return local

    def _is_project_module(self, value: Any) -> bool:
        return inspect.ismodule(value) and is_project_code(value)

    def _imported(self, nodes: list[ast.AST], package: str | None) -> dict[str, Any]:
        """Return the names that the import statements inside a function would bind."""
        names: dict[str, Any] = {}
        for node in nodes:
            # An import in a branch that this task never takes may well fail.
            with suppress(Exception):
                if isinstance(node, ast.ImportFrom):
                    module = import_module("." * node.level + (node.module or ""), package)
                    names |= {alias.asname or alias.name: self._member(module, alias.name) for alias in node.names}
                elif isinstance(node, ast.Import):
                    names |= dict(map(self._binding, node.names))
        return names

    def _member(self, module: Any, name: str) -> Any:
        return getattr(module, name)

    def _binding(self, alias: ast.alias) -> tuple[str, Any]:
        return alias.asname or alias.name, import_module(alias.name)


class ThoroughNameFinder(NameFinder):
    """Also follows folders with no `__init__.py`, and imports of submodules inside a function."""

    def _local_names(self, tree: ast.AST) -> set[str]:
        """Let the variable of a comprehension or an inner function hide a module's name only inside it."""
        return super()._local_names(tree) - set(_free_names(tree, set()))

    def _is_project_module(self, value: Any) -> bool:
        return super()._is_project_module(value) or is_project_package_or_module(value)

    def _member(self, module: Any, name: str) -> Any:
        if hasattr(module, name):
            return getattr(module, name)
        return import_module(f"{module.__name__}.{name}")

    def _binding(self, alias: ast.alias) -> tuple[str, Any]:
        name, module = super()._binding(alias)
        if alias.asname:
            return name, module
        top = name.partition(".")[0]
        return top, import_module(top)


def _free_names(node: ast.AST, bound: set[str]) -> Iterator[str]:
    """Yield the names that are read where no scope around them binds them."""
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id not in bound:
        yield node.id
    if isinstance(node, _SCOPES):
        bound = bound | set(_bound_names(node))
    for child in ast.iter_child_nodes(node):
        yield from _free_names(child, bound)


def _bound_names(node: ast.AST) -> Iterator[str]:
    """Yield the names that are bound under a node, and outside any scope within it."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.arg):
            yield child.arg
        elif isinstance(child, ast.Name) and isinstance(child.ctx, ast.Store):
            yield child.id
        elif not isinstance(child, _SCOPES):
            yield from _bound_names(child)
