"""This module turns an episode's pushes into Foxglove's scene messages."""

from collections.abc import Iterator, Sequence
from typing import Any

import mujoco
import numpy as np
from foxglove_schemas_protobuf.SceneEntityDeletion_pb2 import SceneEntityDeletion
from foxglove_schemas_protobuf.SceneUpdate_pb2 import SceneUpdate

from pytest_policyeval.recording.arrows import RGBA, PlacedArrow, arrows_by_frame
from pytest_policyeval.recording.capture import Capture
from pytest_policyeval.tasks.mujoco_common.poses import apply_pose

from .scene import frame_names

# The head's share of an arrow's length.
_HEAD = 0.25


def push_updates(capture: Capture, nanoseconds: Sequence[int]) -> Iterator[tuple[int, Any]]:
    """Yield a time and a `SceneUpdate` for each sample with a push, and for the first one after it.

    Each message replaces all arrows, so a viewer that seeks needs only the latest.
    """
    model = capture.model
    data = mujoco.MjData(model)
    world = frame_names(model)[0]
    # The first message clears what a viewer has left from later in the episode.
    must_clear = True
    samples = zip(nanoseconds, capture.poses, arrows_by_frame(capture.pushes, capture.steps), strict=True)
    for time, pose, arrows in samples:
        if not arrows and not must_clear:
            continue
        must_clear = bool(arrows)
        apply_pose(model, data, pose)
        update = SceneUpdate()
        update.deletions.add(type=SceneEntityDeletion.ALL).timestamp.FromNanoseconds(time)
        for arrow in arrows:
            entity = update.entities.add(id=arrow.name, frame_id=world)
            entity.timestamp.FromNanoseconds(time)
            entity.metadata.add(key="newtons", value=f"{np.linalg.norm(arrow.force):.4g}")
            _draw(entity, arrow.placed(model, data))
        yield time, update


def _draw(entity: Any, arrow: PlacedArrow) -> None:
    # MuJoCo turns the z axis to a direction, and Foxglove's arrows lie along x.
    z_to_direction, orientation = np.zeros(4), np.zeros(4)
    mujoco.mju_quatZ2Vec(z_to_direction, arrow.direction)
    x_to_z = np.array([1, 0, -1, 0]) / np.sqrt(2)
    mujoco.mju_mulQuat(orientation, z_to_direction, x_to_z)
    entity.arrows.add(
        pose={
            "position": dict(zip("xyz", arrow.tail.tolist(), strict=True)),
            "orientation": dict(zip("wxyz", orientation.tolist(), strict=True)),
        },
        shaft_length=(1 - _HEAD) * arrow.length,
        shaft_diameter=2 * arrow.radius,
        head_length=_HEAD * arrow.length,
        head_diameter=4 * arrow.radius,
        color=dict(zip("rgba", RGBA, strict=True)),
    )
