"""Stacking a policy's last observations, as Stable-Baselines3's `VecFrameStack` does."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pytest_policyeval.arrays.trees import Array, Mask, Tree, leaves, map_leaves, row_bytes
from pytest_policyeval.base.errors import PolicyEvalError

Shape = tuple[int, ...]


@dataclass(frozen=True)
class _Layout:
    """How one array of the task's observation becomes the network's input."""

    # The axis of the batch along which the network's frames are joined.
    axis: int
    dtype: Any
    # The axis along which the task itself has stacked frames, if it has.
    task_axis: int | None = None
    # Whether that axis holds only the frames, and no features or channels.
    own_axis: bool = False

    def frames(self, values: Array, count: int) -> list[Array]:
        """Split a batch of observations into its frames, the oldest first."""
        if self.task_axis is None:
            return [values]
        if self.own_axis:
            return list(np.moveaxis(values, self.task_axis, 0))
        return np.split(values, count, self.task_axis)


class FrameStack:
    """The last `count` frames, the oldest first, with zeros for the steps before the episode began.

    A task may stack frames itself. Those are taken apart, because training padded and normalised single frames.

    Args:
        count: The number of frames.
        space: The network's observation space.
        each_frame: What training did to a frame before it was stacked, if anything.
    """

    def __init__(self, count: int, space: Any, each_frame: Callable[[Tree], Tree] | None) -> None:
        self._count = count
        self._space = space
        self._each_frame = each_frame
        self.reset()

    def reset(self) -> None:
        """Forget all frames."""
        self._layouts: Tree = None
        self._frames: deque[Tree] = deque(maxlen=self._count)
        self._newest: Tree = None

    def __call__(self, observation: Tree, live: Mask) -> Tree:
        """Add the newest frame of a batch of observations, and return the stack."""
        if self._layouts is None:
            self._layouts = self._find_layouts(observation)
        frames = map_leaves(lambda values, layout: layout.frames(values, self._count), observation, self._layouts)
        if len(self._frames) == 1:
            self._check_order(frames, live)
        self._newest = map_leaves(lambda each: each[-1].copy(), frames)
        frame = self._newest
        if self._each_frame is not None:
            frame = self._each_frame(frame)
        self._frames.append(frame)
        return map_leaves(self._joined, self._layouts, *self._frames)

    def _joined(self, layout: _Layout, *frames: Array) -> Array:
        padding = [np.zeros_like(frames[0])] * (self._count - len(frames))
        return np.concatenate([*padding, *frames], layout.axis).astype(layout.dtype)

    def _check_order(self, frames: Tree, live: Mask) -> None:
        """At the second step, check that the task's own stack has moved on by one frame."""
        rows = np.flatnonzero(live).tolist()
        for now, before in zip(leaves(frames), leaves(self._newest), strict=True):
            if len(now) > 1 and all(row_bytes(now[-2], row) != row_bytes(before, row) for row in rows):
                raise PolicyEvalError(
                    f"the task's observations have the size of {self._count} frames, but are not its last frames with "
                    "the oldest first. Let the task observe single frames, which are then stacked as in training."
                )

    def _find_layouts(self, observation: Tree) -> Tree:
        spaces = getattr(self._space, "spaces", None)
        layouts: Tree = None
        if spaces is None and isinstance(observation, np.ndarray):
            layouts = self._layout(observation, self._space)
        elif spaces is not None and isinstance(observation, dict) and observation.keys() == spaces.keys():
            layouts = {key: self._layout(values, spaces[key]) for key, values in observation.items()}
        if any(layout is None for layout in leaves(layouts)):
            trained = self._space.shape
            if spaces is not None:
                trained = {key: part.shape for key, part in spaces.items()}
            found = map_leaves(lambda values: values.shape[1:], observation)
            raise PolicyEvalError(
                f"it was trained on {self._count} stacked frames, together of shape {trained}, but the task's "
                f"observations are {found}. Give the task the other wrappers that it was trained with."
            )
        return layouts

    def _layout(self, values: Array, space: Any) -> _Layout | None:
        """Return how an array maps to the network's input, or None if it does not fit."""
        shape = values.shape[1:]
        # The task observes single frames.
        axis = self._stacking_axis(shape, space.shape)
        if axis is not None:
            return _Layout(axis, space.dtype)
        # The task stacks frames on a new axis, as Gymnasium's FrameStackObservation does.
        if shape[:1] == (self._count,):
            axis = self._stacking_axis(shape[1:], space.shape)
            if axis is not None:
                return _Layout(axis, space.dtype, task_axis=1, own_axis=True)
        # The task joins frames as training did.
        if fits(shape, space.shape):
            channels_first = shape == space.shape and len(shape) == 3 and shape[0] <= min(shape)
            axis = 1 if channels_first else -1
            return _Layout(axis, space.dtype, task_axis=axis)
        return None

    def _stacking_axis(self, frame: Shape, trained: Shape) -> int | None:
        """Return the axis of the batch on which joined frames get the trained shape, if there is one."""
        if frame and fits((*frame[:-1], frame[-1] * self._count), trained):
            return -1
        if frame and (frame[0] * self._count, *frame[1:]) == trained:
            return 1
        return None


def fits(shape: Shape, trained: Shape) -> bool:
    """Tell whether `predict` takes this shape. It moves an image's channels to the front by itself."""
    return shape == trained or (len(shape) == 3 and (shape[2], *shape[:2]) == trained)
