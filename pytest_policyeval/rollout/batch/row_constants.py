"""This module fits the numbers that a condition was given to one row of a batch."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pytest_policyeval.arrays.trees import Tree, map_leaves
from pytest_policyeval.base.errors import PolicyEvalError, choices


def like_one_row(given: Any, batch: Tree, what: str, kind: str) -> Tree:
    """Return a number, an array or a dict of those, as float arrays in the shape of one of the batch's rows.

    Args:
        given: What the user gave.
        batch: A batch of observations or actions.
        what: What messages call `given`.
        kind: What they call one row.
    """
    if isinstance(given, Mapping):
        if not isinstance(batch, Mapping) or set(given) != set(batch):
            found = "is one array"
            if isinstance(batch, Mapping):
                found = f"has {choices(batch)}"
            raise PolicyEvalError(f"{what} has the keys {choices(given)}, but an {kind} {found}. Shape it like one.")
        return {key: like_one_row(given[key], batch[key], f"{what}, under {key!r},", kind) for key in batch}

    def fit(leaf: Any) -> Any:
        shape = tuple(leaf.shape[1:])
        try:
            return np.broadcast_to(np.array(given, float), shape).copy()
        except ValueError:
            raise PolicyEvalError(
                f"{what} is {given!r:.80}, but an {kind} has shape {shape}. Give one number, or shape it like that."
            ) from None

    return map_leaves(fit, batch)
