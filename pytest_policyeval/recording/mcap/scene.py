"""This module turns a MuJoCo model into Foxglove's scene messages. It needs no OpenGL."""

from collections.abc import Iterator, Sequence
from typing import Any

import mujoco
import numpy as np
from foxglove_schemas_protobuf.FrameTransforms_pb2 import FrameTransforms
from foxglove_schemas_protobuf.SceneUpdate_pb2 import SceneUpdate

from pytest_policyeval.arrays.trees import Array
from pytest_policyeval.tasks.mujoco_common.poses import apply_pose

from .glb import glb

_GEOM = mujoco.mjtGeom
_NO_ASSET = -1
# MuJoCo's own viewer hides the groups from here on, which usually hold collision shapes.
_FIRST_HIDDEN_GROUP = 3
_DEFAULT_RGBA = (0.5, 0.5, 0.5, 1.0)
_ENDLESS_PLANE_METRES = 100.0
_PLANE_THICKNESS_METRES = 0.002
_MAX_GRID_LINES = 128


def frame_names(model: Any) -> list[str]:
    """Return the name of each body's coordinate frame. The first is `world`."""
    return [model.body(index).name or f"body {index}" for index in range(model.nbody)]


def scene_update(model: Any) -> Any:
    """Return a `SceneUpdate` with an entity for each visible body, locked to the body's frame."""
    update = SceneUpdate()
    frames = frame_names(model)
    entities = {}
    for shape, asset in _shapes(model):
        colour = _colour(model, shape)
        is_visible = shape.group[0] < _FIRST_HIDDEN_GROUP and colour[3] > 0
        if not is_visible:
            continue
        body = int(shape.bodyid[0])
        if body not in entities:
            entities[body] = update.entities.add(id=frames[body], frame_id=frames[body], frame_locked=True)
        _draw(entities[body], model, shape, asset, colour)
    return update


def _shapes(model: Any) -> Iterator[tuple[Any, int]]:
    """Yield each geom and site, with the id of its mesh or height field."""
    for index in range(model.ngeom):
        yield model.geom(index), int(model.geom_dataid[index])
    # Only some releases of MuJoCo let a site have a mesh.
    site_assets = getattr(model, "site_dataid", [_NO_ASSET] * model.nsite)
    for index in range(model.nsite):
        yield model.site(index), int(site_assets[index])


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
        offset = np.zeros(3)
        mujoco.mju_rotVecQuat(offset, np.array([0.0, 0.0, along_z]), shape.quat)
        pose = {"position": _xyz(shape.pos + offset), "orientation": _wxyz(shape.quat)}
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
        points, faces = _terrain(model.hfield(asset))
        entity.triangles.add(points=list(map(_xyz, points)), indices=faces.ravel().tolist(), **placed())
    elif asset != _NO_ASSET:
        content = _mesh_glb(model, asset, colour)
        entity.models.add(data=content, media_type="model/gltf-binary", scale=_xyz((1, 1, 1)), **placed())


def _mesh_glb(model: Any, mesh_id: int, colour: Array) -> bytes:
    mesh = model.mesh(mesh_id)
    first_vertex = mesh.vertadr[0]
    first_face = mesh.faceadr[0]
    vertices = model.mesh_vert[first_vertex : first_vertex + mesh.vertnum[0]]
    faces = model.mesh_face[first_face : first_face + mesh.facenum[0]]
    return glb(vertices, faces, colour)


def _terrain(field: Any) -> tuple[Array, Array]:
    """Return a height field's points, and the point indices of two triangles for each cell."""
    half_x, half_y, max_height, _ = field.size
    heights = field.data.reshape(field.nrow[0], field.ncol[0])
    rows = _grid_lines(heights.shape[0])
    cols = _grid_lines(heights.shape[1])
    x, y = np.meshgrid((2 * cols / cols[-1] - 1) * half_x, (2 * rows / rows[-1] - 1) * half_y)
    z = heights[np.ix_(rows, cols)] * max_height
    points = np.stack([x, y, z], axis=-1).reshape(-1, 3)

    corner = np.arange(x.size).reshape(x.shape)[:-1, :-1].ravel()
    above = corner + len(cols)
    faces = np.stack([corner, corner + 1, above + 1, corner, above + 1, above], axis=1)
    return points, faces


def _grid_lines(count: int) -> Array:
    """Return the indices of the grid lines to keep, evenly spaced from the first to the last."""
    return np.linspace(0, count - 1, min(count, _MAX_GRID_LINES)).round().astype(int)


def _colour(model: Any, shape: Any) -> Array:
    """Return a shape's RGBA as MuJoCo chooses it, with a texture reduced to its mean colour."""
    colour: Array = shape.rgba.astype(float)
    material = int(shape.matid[0])
    if material < 0:
        return colour
    if np.array_equal(shape.rgba, _DEFAULT_RGBA):
        colour = model.mat_rgba[material].astype(float)
    texture = model.mat_texid[material, int(mujoco.mjtTextureRole.mjTEXROLE_RGB)]
    if texture >= 0:
        channels = model.tex_nchannel[texture]
        start = model.tex_adr[texture]
        length = model.tex_width[texture] * model.tex_height[texture] * channels
        pixels = model.tex_data[start : start + length].reshape(-1, channels)
        colour[:3] *= pixels[:, :3].mean(axis=0) / 255
    return colour


def _xyz(values: Any) -> dict[str, float]:
    return dict(zip("xyz", map(float, values), strict=True))


def _wxyz(values: Any) -> dict[str, float]:
    return dict(zip("wxyz", map(float, values), strict=True))
