"""Operations that work on both numpy arrays and torch tensors, as vector environments use either."""

from typing import Any

import numpy as np
import torch

from pytest_policyeval.arrays.trees import Tree, map_leaves


def copy_array(values: Any) -> Any:
    """Return a copy of an array or a tensor."""
    if torch.is_tensor(values):
        return values.detach().clone()
    return values.copy()


def zeros_like(values: Any) -> Any:
    """Return zeros with the library, shape and type of `values`."""
    if torch.is_tensor(values):
        return torch.zeros_like(values)
    return np.zeros_like(values)


def convert_like(template: Any, values: Any) -> Any:
    """Return `values` in the library, and on the device, of `template`."""
    if torch.is_tensor(template):
        return torch.as_tensor(values, device=template.device)
    if torch.is_tensor(values):
        return values.numpy(force=True)
    return np.asarray(values)


def where_rows(rows: Any, inside: Tree, outside: Tree) -> Tree:
    """Return `inside` in the masked rows and `outside` in the others, in the library of `outside`."""

    def choose(outside_leaf: Any, inside_leaf: Any) -> Any:
        trailing_axes = [1] * (outside_leaf.ndim - 1)
        mask = convert_like(outside_leaf, rows).reshape(-1, *trailing_axes)
        inside_leaf = convert_like(outside_leaf, inside_leaf)
        if torch.is_tensor(outside_leaf):
            return torch.where(mask, inside_leaf, outside_leaf)
        return np.where(mask, inside_leaf, outside_leaf)

    return map_leaves(choose, outside, inside)
