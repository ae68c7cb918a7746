"""This module adds noise to what the players observe, for `vary.ObservationNoise`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from pytest_policyeval.arrays.trees import Array, Tree, leaves, map_leaves
from pytest_policyeval.schema.conditions.built_in import ObservationNoise
from pytest_policyeval.tasks.conditions.batch import Applied
from pytest_policyeval.tasks.vector.backend import convert_like, where_rows

from .row_constants import like_one_row

# Each row's generator is called once for many steps. Its numbers do not depend on how many that is.
_MOST_STEPS_AHEAD = 128
_MOST_NUMBERS_AHEAD = 2**21


class NoisyObservations:
    """This adds noise to floats, and to bytes, which are taken for pixels. Other parts stay as they are.

    Args:
        noise: The condition.
        rows: The rows whose episodes count.
    """

    def __init__(self, noise: Applied[ObservationNoise], rows: Sequence[int]) -> None:
        self._noise = noise
        self._generators = {row: noise.generator(row) for row in rows if noise.values[row]}
        self._has_noise: Any = np.isin(np.arange(len(noise.values)), list(self._generators))
        self._scale: Array | None = None
        # The noise of the coming steps, by step, row and number.
        self._ahead: Any = ()
        self._next = 0

    def __call__(self, observation: Tree) -> Tree:
        """Return one step's observation with its noise."""
        parts = [leaf for leaf in leaves(observation) if _takes_noise(leaf)]
        if not parts or not self._generators:
            return observation
        if self._scale is None:
            self._scale = self._flat_scale(observation)
            self._has_noise = convert_like(parts[0], self._has_noise)
        if self._next == len(self._ahead):
            self._ahead = convert_like(parts[0], self._draw(self._scale))
            self._next = 0
        remaining = self._ahead[self._next]
        self._next += 1

        def add(leaf: Any) -> Any:
            nonlocal remaining
            if not _takes_noise(leaf):
                return leaf
            size = int(np.prod(leaf.shape[1:]))
            noise, remaining = remaining[:, :size], remaining[:, size:]
            # Adding zero would turn a -0 into 0, and a row without noise must keep its bits.
            return where_rows(self._has_noise, _sum(leaf, noise.reshape(leaf.shape)), leaf)

        return map_leaves(add, observation)

    def _flat_scale(self, observation: Tree) -> Array:
        what = f"the scale of the condition {self._noise.name!r}"
        scales = like_one_row(self._noise.condition.scale.value, observation, what, "observation")
        pairs = zip(leaves(observation), leaves(scales), strict=True)
        return np.concatenate([scale.ravel() for leaf, scale in pairs if _takes_noise(leaf)])

    def _draw(self, scale: Array) -> Array:
        width = len(self._noise.values)
        steps = max(1, min(_MOST_STEPS_AHEAD, _MOST_NUMBERS_AHEAD // max(1, width * len(scale))))
        noise = np.zeros((steps, width, len(scale)))
        for row, generator in self._generators.items():
            noise[:, row] = generator.standard_normal((steps, len(scale))) * (self._noise.values[row] * scale)
        return noise


def _takes_noise(leaf: Any) -> bool:
    if torch.is_tensor(leaf):
        return leaf.is_floating_point() or leaf.dtype is torch.uint8
    return bool(leaf.dtype.kind == "f" or leaf.dtype == np.uint8)


def _sum(leaf: Any, noise: Any) -> Any:
    """Return the sum in the leaf's own type."""
    total = leaf + noise
    if leaf.dtype in (np.uint8, torch.uint8):
        total = total.round().clip(0, 255)
    if torch.is_tensor(leaf):
        return total.to(leaf.dtype)
    return total.astype(leaf.dtype, copy=False)
