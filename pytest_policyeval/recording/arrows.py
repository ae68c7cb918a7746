"""This module works out the arrows that show an episode's pushes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pytest_policyeval.arrays.trees import Array
from pytest_policyeval.tasks.conditions.physical.pushes import scheduled_pushes

# The process that renders imports this module, and has no need of torch.
if TYPE_CHECKING:
    from pytest_policyeval.rollout.batch.base import Batch

RGBA = (1.0, 0.25, 0.1, 1.0)
# An arrow's length, as a share of the model's extent, and its shaft's radius, as a share of that length.
_LENGTH = 0.5
_RADIUS = 0.04


class PushArrow(NamedTuple):
    """A push arrow starts at a body's centre of mass, and points the way that the body is pushed.

    Attributes:
        name: The condition's name.
        body: The body's name.
        force: The force in the world's frame, in newtons.
        start: When the push starts, in steps.
        end: When it ends, in steps.
    """

    name: str
    body: str
    force: Array
    start: float
    end: float

    def placed(self, model: Any, data: Any) -> "PlacedArrow":
        """Return the arrow's shape in the pose that `data` has."""
        length = _LENGTH * model.stat.extent
        direction = self.force / np.linalg.norm(self.force)
        return PlacedArrow(data.body(self.body).xipos.copy(), direction, length, _RADIUS * length)


class PlacedArrow(NamedTuple):
    """This is an arrow in the world's frame. Its sizes are in metres."""

    tail: Array
    direction: Array
    length: float
    radius: float


def push_arrows(batch: "Batch", row: int) -> list[PushArrow]:
    """Return an arrow for each push that has a force in this row."""
    pushes = scheduled_pushes(batch.conditions.only(row), batch.simulation.setup)
    return [PushArrow(push.name, push.body, push.forces[0], push.starts[0], push.ends[0]) for push in pushes]


def arrows_by_frame(arrows: Sequence[PushArrow], steps: Sequence[int]) -> list[list[PushArrow]]:
    """Return, for the frame at each of `steps`, the pushes that act before the next frame.

    So a push that is shorter than the time between two frames still shows in one.
    """
    next_steps = [*steps[1:], steps[-1]]
    return [
        [arrow for arrow in arrows if arrow.start < next_step and step < arrow.end]
        for step, next_step in zip(steps, next_steps, strict=True)
    ]
