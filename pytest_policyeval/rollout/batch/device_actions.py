"""Checking and clipping a policy's actions without waiting for their device."""

from typing import Any

import numpy as np
import torch

from pytest_policyeval.arrays.action_spaces import ActionSpace, Continuous, Discrete, Named
from pytest_policyeval.arrays.trees import Tree, leaves, map_leaves
from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.policies.calling.torch_modules import to_numpy


class DeviceActions:
    """For one player in one batch. The space itself sees the first answer, and any of another shape or type."""

    def __init__(self, space: ActionSpace, width: int, device: str) -> None:
        self._space, self._width, self._device = space, width, device
        self._form: object = None
        self._bounds = _bounds(space, device)
        self._outside = torch.zeros((), dtype=torch.bool, device=device)

    def accept(self, answer: Any) -> Tree:
        """For an answer that was made on the device."""
        form = map_leaves(lambda leaf: (leaf.shape, leaf.dtype) if torch.is_tensor(leaf) else object(), answer)
        if form != self._form:
            accepted = self.from_host(self._space.accept(to_numpy(answer), np.zeros(self._width, bool)))
            self._form, self._types = form, map_leaves(lambda leaf: leaf.dtype, accepted)
            return accepted
        return map_leaves(lambda dtype, leaf: leaf.detach().to(self._device, dtype), self._types, answer)

    def from_host(self, action: Tree) -> Tree:
        return map_leaves(lambda leaf: torch.tensor(leaf, device=self._device), action)

    def clip(self, action: Tree, live: torch.Tensor, *, continuous: bool = True) -> tuple[Tree, torch.Tensor]:
        """A finite copy within the bounds, and the rows that the bounds changed.

        Without `continuous`, only discrete actions are held to their bounds.
        """
        changed = torch.zeros_like(live)

        def clip(leaf: torch.Tensor, bounds: list[torch.Tensor]) -> torch.Tensor:
            nonlocal changed
            finite = torch.nan_to_num(leaf, 0, 0, 0)
            if not bounds or (leaf.is_floating_point() and not continuous):
                return finite
            within = finite.clamp(*bounds).to(leaf.dtype)
            rows = (within != finite).reshape(self._width, -1).any(dim=1)
            if leaf.is_floating_point():
                changed = changed | rows
            else:
                self._outside |= (rows & live).any()
            return within

        return map_leaves(clip, action, self._bounds), changed

    def refuse_outside(self) -> None:
        """This waits for the device."""
        if self._outside.item():
            raise PolicyEvalError(
                "the policy chose a discrete action that the task does not have. "
                "Check that the checkpoint was trained on this task."
            )


def non_finite(tree: Tree, like: torch.Tensor, *, only_nan: bool = False) -> torch.Tensor:
    """The rows that hold a NaN, or unless `only_nan`, an infinity."""
    rows = torch.zeros_like(like)
    for leaf in leaves(tree):
        if torch.is_tensor(leaf) and leaf.is_floating_point():
            broken = torch.isnan(leaf) if only_nan else ~torch.isfinite(leaf)
            rows |= broken.reshape(len(like), -1).any(dim=1)
    return rows


def _bounds(space: ActionSpace, device: str) -> Tree:
    if isinstance(space, Named):
        return {key: _bounds(part, device) for key, part in space.parts.items()}
    ends = (space.low, space.high) if isinstance(space, Continuous | Discrete) else ()
    return [torch.tensor(end, device=device) for end in ends]
