"""Finds the names that the project's functions read and write. It goes by their spelling, whoever owns them."""

import ast
import inspect
from collections.abc import Iterator, Mapping
from functools import cached_property, lru_cache
from types import FunctionType, MethodType
from typing import Any

from pytest_policyeval.base.project_code import is_project_function, is_project_module
from pytest_policyeval.tasks.fingerprint.attribute_uses import MUTATING
from pytest_policyeval.tasks.fingerprint.code import syntax_of
from pytest_policyeval.tasks.fingerprint.thorough import function_of
from pytest_policyeval.tasks.objects.graph import global_names

_REMEMBERED_FUNCTIONS = 5_000
_METHODS = (MethodType, classmethod, staticmethod, property, cached_property)


def names_read(member: Any, members: Mapping[str, Any]) -> set[str]:
    """Return the names that a function and its helpers read. `members` are those of its class."""
    names: set[str] = set()
    for function in _with_helpers(member, members):
        names.update(set(global_names(function)) - _only_of_episode(function), optional_attributes(function))
        if reads_any_name(function):
            names.update(name for name in members if not name.startswith("__"))
    return names


def optional_names_read(member: Any, members: Mapping[str, Any]) -> set[str]:
    """Return those of them that may be missing."""
    return {name for function in _with_helpers(member, members) for name in optional_attributes(function)}


def names_written(member: Any, members: Mapping[str, Any]) -> set[str]:
    """Return the names of the attributes and globals that a function and its helpers set, remove or change in place."""
    nodes = [node for function in _with_helpers(member, members) for node in _nodes(function)]
    return {name for node in nodes for name in _written_by(node)}


def names_written_at_teardown(fixture: Any) -> set[str]:
    """Return those that a fixture writes after its `yield`."""
    nodes = _nodes(inspect.unwrap(fixture))
    yields = [node.lineno for node in nodes if isinstance(node, ast.Yield)]
    if not yields:
        return set()
    return {name for node in nodes if getattr(node, "lineno", 0) > min(yields) for name in _written_by(node)}


@lru_cache(_REMEMBERED_FUNCTIONS)
def reads_any_name(function: FunctionType) -> bool:
    """Say whether a function reads attributes whose names it computes."""
    for node in _nodes(function):
        match node:
            case ast.Name(id="vars" | "attrgetter") | ast.Attribute(attr="__dict__" | "attrgetter"):
                return True
            case ast.Call(func=ast.Name(id="getattr"), args=[_, key, *_]) if not isinstance(key, ast.Constant):
                return True
    return False


@lru_cache(_REMEMBERED_FUNCTIONS)
def optional_keys(function: FunctionType) -> frozenset[str]:
    """Return the keys that a function looks up in a way that allows them to be missing."""
    keys = set()
    for node in _nodes(function):
        match node:
            case ast.Call(func=ast.Attribute(attr="get"), args=[ast.Constant(value=str(key)), *_]):
                keys.add(key)
            case ast.Compare(left=ast.Constant(value=str(key)), ops=[ast.In() | ast.NotIn()]):
                keys.add(key)
    return frozenset(keys)


@lru_cache(_REMEMBERED_FUNCTIONS)
def optional_attributes(function: FunctionType) -> frozenset[str]:
    """Return the attributes that a function names in a call of `getattr` or `hasattr`."""
    names = set()
    for node in _nodes(function):
        match node:
            case ast.Call(func=ast.Name(id="getattr" | "hasattr"), args=[_, ast.Constant(value=str(name)), *_]):
                names.add(name)
    return frozenset(names)


@lru_cache(_REMEMBERED_FUNCTIONS)
def _only_of_episode(function: FunctionType) -> frozenset[str]:
    """Return the names that stand in a function only as in `episode.seed`. No test can set those."""
    of_episode, others = set(), set()
    for node in _nodes(function):
        match node:
            case ast.Attribute(value=ast.Name(id="episode"), attr=name):
                of_episode.add(name)
            case ast.Attribute(attr=name) | ast.Name(id=name):
                others.add(name)
    return frozenset(of_episode - others)


def _nodes(function: Any) -> list[ast.AST]:
    tree = syntax_of(function)
    if tree is None:
        return []
    return list(ast.walk(tree))


def _with_helpers(member: Any, members: Mapping[str, Any]) -> list[FunctionType]:
    """Return a function, and the project's functions and the methods that it names, at any depth."""
    found: list[FunctionType] = []
    waiting = [member]
    while waiting:
        function = waiting.pop()
        # Any value of a module comes by here, and the __getattr__ of some raises KeyError.
        if isinstance(function, _METHODS):
            function = function_of(function)
        if (wrapped := inspect.getattr_static(function, "__wrapped__", None)) is not None:
            waiting.append(wrapped)
        if not inspect.isfunction(function) or function in found or not is_project_function(function):
            continue
        found.append(function)
        names = global_names(function)
        modules = filter(is_project_module, map(function.__globals__.get, names))
        for owner in (members, function.__globals__, *map(vars, modules)):
            waiting += [owner[name] for name in names if name in owner]
    return found


def _written_by(node: ast.AST) -> Iterator[str]:
    match node:
        case ast.Global(names=names):
            yield from names
        case ast.Attribute(attr=name, ctx=ast.Store() | ast.Del()):
            yield name
        case ast.Call(func=ast.Name(id="setattr") | ast.Attribute(attr="setattr"), args=[_, ast.Constant() as key, _]):
            yield str(key.value)
        case ast.Subscript(value=changed, ctx=ast.Store() | ast.Del()):
            yield from _name_of(changed)
        case ast.Attribute(value=changed, attr=method) if method in MUTATING:
            yield from _name_of(changed)


def _name_of(node: ast.expr) -> Iterator[str]:
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name):
            yield name
        case ast.Subscript(value=container):
            yield from _name_of(container)
