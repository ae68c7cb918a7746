"""This module turns a MuJoCo model into Foxglove's scene messages. It needs no OpenGL."""

from collections.abc import Iterator, Sequence
from typing import Any

import mujoco
from foxglove_schemas_protobuf.FrameTransforms_pb2 import FrameTransforms
from foxglove_schemas_protobuf.SceneUpdate_pb2 import SceneUpdate

from pytest_policyeval.arrays.trees import Array
from pytest_policyeval.recording.shapes import NO_ASSET, mesh_triangles, shifted_position, terrain, visible_shapes
from pytest_policyeval.tasks.mujoco_common.poses import apply_pose

from .glb import glb

_GEOM = mujoco.mjtGeom
_ENDLESS_PLANE_METRES = 100.0
_PLANE_THICKNESS_METRES = 0.002


def frame_names(model: Any) -> list[str]:
    """Return the name of each body's coordinate frame. The first is `world`."""
    return [model.body(index).name or f"body {index}" for index in range(model.nbody)]


def scene_update(model: Any) -> Any:
    """Return a `SceneUpdate` with an entity for each visible body, locked to the body's frame."""
    update = SceneUpdate()
    frames = frame_names(model)
    entities = {}
    for shape, asset, colour in visible_shapes(model):
        body = int(shape.bodyid[0])
        if body not in entities:
            entities[body] = update.entities.add(id=frames[body], frame_id=frames[body], frame_locked=True)
        _draw(entities[body], model, shape, asset, colour)
    return update


def transforms(model: Any, poses: Sequence[Array], nanoseconds: Sequence[int]) -> Iterator[Any]:
    """Yield a `FrameTransforms` for each pose, which places every body in the world.

    Args:
        model: The MuJoCo model.
        poses: Poses as `read_pose` gives them.
        nanoseconds: The time of each pose since the episode's start, in nanoseconds.
    """
    data = mujoco.MjData(model)
    world, *bodies = frame_names(model)
    for pose, time in zip(poses, nanoseconds, strict=True):
        apply_pose(model, data, pose)
        positions = data.xpos[1:].tolist()
        quaternions = data.xquat[1:].tolist()
        message = FrameTransforms()
        for body, position, quaternion in zip(bodies, positions, quaternions, strict=True):
            transform = message.transforms.add(
                parent_frame_id=world,
                child_frame_id=body,
                translation=_xyz(position),
                rotation=_wxyz(quaternion),
            )
            transform.timestamp.FromNanoseconds(time)
        yield message


def _draw(entity: Any, model: Any, shape: Any, asset: int, colour: Array) -> None:
    """Add the primitives that show one geom or site to an entity."""
    kind = _GEOM(shape.type[0])
    # MuJoCo's sizes are half-lengths, and Foxglove's are whole ones.
    size = 2 * shape.size
    rgba = dict(zip("rgba", colour.tolist(), strict=True))

    def placed(along_z: float = 0.0) -> dict[str, Any]:
        """Return the pose and colour of a primitive, shifted along the shape's own z axis."""
        pose = {"position": _xyz(shifted_position(shape, along_z)), "orientation": _wxyz(shape.quat)}
        return {"pose": pose, "color": rgba}

    if kind == _GEOM.mjGEOM_PLANE:
        length = size[0] or _ENDLESS_PLANE_METRES
        width = size[1] or _ENDLESS_PLANE_METRES
        thickness = _PLANE_THICKNESS_METRES
        entity.cubes.add(size=_xyz((length, width, thickness)), **placed(-thickness / 2))
    elif kind == _GEOM.mjGEOM_BOX:
        entity.cubes.add(size=_xyz(size), **placed())
    elif kind == _GEOM.mjGEOM_SPHERE:
        entity.spheres.add(size=_xyz([size[0]] * 3), **placed())
    elif kind == _GEOM.mjGEOM_ELLIPSOID:
        entity.spheres.add(size=_xyz(size), **placed())
    elif kind in (_GEOM.mjGEOM_CYLINDER, _GEOM.mjGEOM_CAPSULE):
        diameter, length = size[:2]
        entity.cylinders.add(size=_xyz((diameter, diameter, length)), bottom_scale=1, top_scale=1, **placed())
        if kind == _GEOM.mjGEOM_CAPSULE:
            for end in (-length / 2, length / 2):
                entity.spheres.add(size=_xyz([diameter] * 3), **placed(end))
    elif kind == _GEOM.mjGEOM_HFIELD:
        points, faces = terrain(model.hfield(asset))
        entity.triangles.add(points=list(map(_xyz, points)), indices=faces.ravel().tolist(), **placed())
    elif asset != NO_ASSET:
        content = glb(*mesh_triangles(model, asset), colour)
        entity.models.add(data=content, media_type="model/gltf-binary", scale=_xyz((1, 1, 1)), **placed())


def _xyz(values: Any) -> dict[str, float]:
    return dict(zip("xyz", map(float, values), strict=True))


def _wxyz(values: Any) -> dict[str, float]:
    return dict(zip("wxyz", map(float, values), strict=True))
