"""Functions of trees, which is what observations and actions are.

A tree is an array, or a dict or tuple of trees. Text is an array of objects. These functions run
at every step, so several test first for the usual case of a single array.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Tree: TypeAlias = Any
Array: TypeAlias = NDArray[Any]
Mask: TypeAlias = NDArray[np.bool_]

# An array with more numbers than this in a row is taken for an image or a point cloud.
_MOST_COLUMNS = 512


def map_leaves(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Return a tree of `function` applied to each leaf, and to the matching leaves of `others`."""
    if type(tree) is np.ndarray:
        return function(tree, *others)
    if isinstance(tree, Mapping):
        return {key: map_leaves(function, tree[key], *(other[key] for other in others)) for key in tree}
    if isinstance(tree, tuple):
        return tuple(map_leaves(function, *parts) for parts in zip(tree, *others, strict=True))
    return function(tree, *others)


def leaves(tree: Tree) -> list[Any]:
    """Return the tree's leaves in order."""
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found


def stack(rows: list[Tree]) -> Tree:
    """Join a tree for each row into one tree with a leading batch axis."""
    if type(rows[0]) is np.ndarray:
        return np.array(rows)
    return map_leaves(_stack_leaves, *rows)


def _stack_leaves(*rows: Any) -> Array:
    if isinstance(rows[0], str):
        return np.array(rows, dtype=object)
    return np.array(rows)


def as_batch(tree: Tree) -> Tree:
    """Return the tree with arrays in place of lists. A list of strings becomes text."""

    def convert(leaf: Any) -> Array:
        array = np.asarray(leaf)
        if array.dtype.kind == "U":
            return array.astype(object)
        return array

    return map_leaves(convert, tree)


def to_host(tree: Tree) -> Tree:
    """Return the tree with numpy arrays in place of tensors. This waits for their device."""
    return map_leaves(_leaf_to_host, tree)


def _leaf_to_host(leaf: Any) -> Any:
    # This tells a tensor without importing torch.
    if hasattr(leaf, "is_cuda"):
        return leaf.numpy(force=True)
    return leaf


def take(tree: Tree, row: int | slice | Array) -> Tree:
    """Return one row, or some rows, of every leaf."""
    return map_leaves(lambda leaf: leaf[row], tree)


def zeroed(tree: Tree, rows: Mask) -> Tree:
    """Return a copy with zeros in these rows."""

    def without_rows(leaf: Array) -> Array:
        copy = leaf.copy()
        copy[rows] = 0
        return copy

    return map_leaves(without_rows, tree)


def columns(tree: Tree, name: str | None) -> tuple[list[str], Array]:
    """Return the names of a batch's columns, and its numbers as one table.

    Images and text are left out. The names start with `name`, and without it there are none.
    """
    if isinstance(tree, np.ndarray) or not isinstance(tree, Mapping | tuple):
        return _leaf_columns(tree, name)
    if isinstance(tree, tuple):
        tree = dict(enumerate(tree))
    names = []
    tables = []
    for key, branch in tree.items():
        branch_names, table = columns(branch, name and f"{name}[{key!r}]")
        names += branch_names
        tables.append(table)
    return names, np.concatenate(tables, axis=1)


def _leaf_columns(leaf: Array, name: str | None) -> tuple[list[str], Array]:
    if leaf.dtype.kind not in "fiub" or leaf.ndim > 3 or leaf[0].size > _MOST_COLUMNS:
        return [], np.empty((len(leaf), 0))
    names = []
    if name:
        # A leaf with one number in each row has an empty index.
        names = [f"{name}{list(index) or ''}" for index in np.ndindex(leaf.shape[1:])]
    if leaf.ndim == 2:
        return names, leaf
    return names, leaf.reshape(len(leaf), -1)


def non_finite_rows(tree: Tree) -> Mask | None:
    """Return the rows that hold a NaN or an infinity, or None in the usual case that no row does."""
    found: Mask | None = None
    arrays = [tree] if type(tree) is np.ndarray else leaves(tree)
    for leaf in arrays:
        if leaf.dtype.kind != "f":
            continue
        finite = np.isfinite(leaf)
        # Searching the bytes takes a fraction of the time that numpy's all() does.
        if 0 not in finite.tobytes():
            continue
        rows: Any = ~finite.reshape(len(leaf), -1).all(axis=1)
        if found is not None:
            rows = rows | found
        found = rows
    return found


def nan_rows(tree: Tree) -> Mask | None:
    """Return the rows that hold a NaN, or None if no row does."""
    found = [np.isnan(leaf).reshape(len(leaf), -1).any(axis=1) for leaf in leaves(tree) if leaf.dtype.kind == "f"]
    rows: Mask = np.logical_or.reduce(found)
    if not rows.any():
        return None
    return rows


def row_bytes(tree: Tree, row: int) -> bytes:
    """Return the contents of one row, for hashing."""
    parts = []
    for leaf in leaves(tree):
        if leaf.dtype == object:
            parts.append(repr(leaf[row]).encode())
        else:
            parts.append(leaf[row : row + 1].tobytes())
    return b"".join(parts)


def shapes(tree: Tree) -> str:
    """Return the shape of each leaf as text, for messages."""
    return str(map_leaves(np.shape, tree))
