"""This module checks and clips a player's actions without waiting for their device."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pytest_policyeval.arrays.action_spaces import ActionSpace, Continuous, Discrete, Named
from pytest_policyeval.arrays.trees import Tree, leaves, map_leaves
from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.policies.calling.torch_modules import to_numpy


class DeviceActions:
    """This checks the actions of one player in one batch.

    The action space's full check needs a copy on the host. So it runs only on the first answer, and
    on any answer whose shape or dtype has changed.
    """

    def __init__(self, space: ActionSpace, width: int, device: str) -> None:
        self._space = space
        self._width = width
        self._device = device
        self._layout: object = None
        self._bounds = _bounds(space, device)
        self._invalid_choices: Tensor | None = None

    def accept(self, answer: Any) -> Tree:
        """Check an answer that was made on the device, and return it in the space's dtypes."""
        layout = map_leaves(_layout_of, answer)
        if layout != self._layout:
            on_host = self._space.accept(to_numpy(answer), np.zeros(self._width, bool))
            accepted = self.from_host(on_host)
            self._layout = layout
            self._dtypes = map_leaves(lambda leaf: leaf.dtype, accepted)
            return accepted
        return map_leaves(lambda dtype, leaf: leaf.detach().to(self._device, dtype), self._dtypes, answer)

    def from_host(self, action: Tree) -> Tree:
        """Copy actions that are already checked to the device."""
        return map_leaves(lambda leaf: torch.tensor(leaf, device=self._device), action)

    def clip(self, action: Tree, live: Tensor, *, continuous: bool = True) -> tuple[Tree, Tensor | None]:
        """Return a finite copy within the bounds, and the rows that the bounds changed, if they can have.

        Without `continuous`, only discrete actions are held to their bounds.
        """
        changed = None

        def clip(leaf: Tensor, bounds: _Bounds | None) -> Tensor:
            nonlocal changed
            finite = torch.nan_to_num(leaf, 0, 0, 0)
            if bounds is None or (leaf.is_floating_point() and not continuous):
                return finite
            within = finite.clamp(*bounds.of_type(leaf.dtype))
            rows = (within != finite).reshape(self._width, -1).any(dim=1)
            if leaf.is_floating_point():
                changed = either(changed, rows)
            else:
                self._invalid_choices = either(self._invalid_choices, rows & live)
            return within

        return map_leaves(clip, action, self._bounds), changed

    def refuse_invalid_choices(self) -> None:
        """Raise if a live row has chosen a discrete action out of range. This waits for the device."""
        if self._invalid_choices is not None and self._invalid_choices.any():
            raise PolicyEvalError(
                "the policy chose a discrete action that the task does not have. "
                "Check that the checkpoint was trained on this task."
            )


class _Bounds:
    """These are an action's lowest and highest values, on the device."""

    def __init__(self, space: Continuous | Discrete, device: str) -> None:
        self._given = [torch.tensor(bound, device=device) for bound in (space.low, space.high)]
        self._by_type: dict[torch.dtype, list[Tensor]] = {}

    def of_type(self, dtype: torch.dtype) -> list[Tensor]:
        if dtype not in self._by_type:
            self._by_type[dtype] = [bound.to(dtype) for bound in self._given]
        return self._by_type[dtype]


def _layout_of(leaf: Any) -> object:
    if torch.is_tensor(leaf):
        return leaf.shape, leaf.dtype
    # This equals nothing else, so an answer that is not a tensor always gets the full check.
    return object()


def non_finite(tree: Tree, *, only_nan: bool = False) -> Tensor | None:
    """Return the rows that hold a NaN, or unless `only_nan`, an infinity. None means that no leaf has floats."""
    rows = None
    for leaf in leaves(tree):
        if torch.is_tensor(leaf) and leaf.is_floating_point():
            # A finite number less itself is 0, and any other gives NaN. `isfinite` launches four kernels.
            broken = torch.isnan(leaf) if only_nan else leaf - leaf
            rows = either(rows, broken.reshape(len(leaf), -1).any(dim=1))
    return rows


def either(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """Return the rows that are in either mask. None stands for no row."""
    if first is None:
        return second
    if second is None:
        return first
    return first | second


def _bounds(space: ActionSpace, device: str) -> Tree:
    if isinstance(space, Named):
        return {key: _bounds(part, device) for key, part in space.parts.items()}
    if isinstance(space, Continuous | Discrete):
        return _Bounds(space, device)
    return None
