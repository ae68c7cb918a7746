"""Observations and actions are trees: an array, or a dict or tuple of trees. Text is an array of objects."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Tree: TypeAlias = Any
Array: TypeAlias = NDArray[Any]
Mask: TypeAlias = NDArray[np.bool_]

# In one array. More than this is taken for an image or a point cloud.
_MOST_COLUMNS = 512


def map_leaves(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    if type(tree) is np.ndarray:
        return function(tree, *others)
    if isinstance(tree, Mapping):
        return {key: map_leaves(function, tree[key], *(other[key] for other in others)) for key in tree}
    if isinstance(tree, tuple):
        return tuple(map_leaves(function, *parts) for parts in zip(tree, *others, strict=True))
    return function(tree, *others)


def leaves(tree: Tree) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found


def stack(rows: list[Tree]) -> Tree:
    """One tree with a leading batch axis, from a tree for each row."""
    if type(rows[0]) is np.ndarray:
        return np.array(rows)
    return map_leaves(lambda *parts: np.array(parts, dtype=object if isinstance(parts[0], str) else None), *rows)


def as_batch(tree: Tree) -> Tree:
    """Arrays in place of lists. A list of strings becomes text."""

    def convert(leaf: Any) -> Array:
        array = np.asarray(leaf)
        return array.astype(object) if array.dtype.kind == "U" else array

    return map_leaves(convert, tree)


def to_host(tree: Tree) -> Tree:
    """Arrays in place of tensors. This waits for their device."""
    return map_leaves(lambda leaf: leaf.numpy(force=True) if hasattr(leaf, "is_cuda") else leaf, tree)


def take(tree: Tree, row: int | slice | Array) -> Tree:
    return map_leaves(lambda leaf: leaf[row], tree)


def zeroed(tree: Tree, rows: Mask) -> Tree:
    """Return a copy with zeros in these rows."""

    def without_rows(leaf: Array) -> Array:
        copy = leaf.copy()
        copy[rows] = 0
        return copy

    return map_leaves(without_rows, tree)


def columns(tree: Tree, name: str | None) -> tuple[list[str], Array]:
    """A batch's numbers as one table, and with `name`, the name of each column. Images and text are left out."""
    if type(tree) is np.ndarray and tree.ndim == 2 and name is None and tree[0].size <= _MOST_COLUMNS:
        return [], tree if tree.dtype.kind in "fiub" else np.empty((len(tree), 0))
    if isinstance(tree, Mapping | tuple):
        pairs = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
        parts = [columns(part, name and f"{name}[{key!r}]") for key, part in pairs]
        return [each for names, _ in parts for each in names], np.concatenate([table for _, table in parts], axis=1)
    if tree.dtype.kind not in "fiub" or tree.ndim > 3 or tree[0].size > _MOST_COLUMNS:
        return [], np.empty((len(tree), 0))
    places = np.ndindex(tree.shape[1:]) if name else ()
    return [f"{name}{list(place) or ''}" for place in places], tree.reshape(len(tree), -1)


def non_finite_rows(tree: Tree) -> Mask | None:
    """The rows that hold a NaN or an infinity; None in the usual case that no row does."""
    found: Mask | None = None
    for leaf in (tree,) if type(tree) is np.ndarray else leaves(tree):
        # At every step, searching the bytes takes a fraction of the time that numpy's all() does.
        if leaf.dtype.kind == "f" and 0 in (finite := np.isfinite(leaf)).tobytes():
            rows: Any = ~finite.reshape(len(leaf), -1).all(axis=1)
            found = rows if found is None else found | rows
    return found


def nan_rows(tree: Tree) -> Mask | None:
    """Return the rows that hold a NaN, or None if no row does."""
    found = [np.isnan(leaf).reshape(len(leaf), -1).any(axis=1) for leaf in leaves(tree) if leaf.dtype.kind == "f"]
    rows: Mask = np.logical_or.reduce(found)
    return rows if rows.any() else None


def row_bytes(tree: Tree, row: int) -> bytes:
    return b"".join(
        repr(leaf[row]).encode() if leaf.dtype == object else leaf[row : row + 1].tobytes() for leaf in leaves(tree)
    )


def shapes(tree: Tree) -> str:
    return str(map_leaves(np.shape, tree))
