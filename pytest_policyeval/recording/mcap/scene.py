"""A MuJoCo model as Foxglove's scene messages. This needs no OpenGL."""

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
# MuJoCo's own viewer hides the groups from here on, which usually hold collision shapes.
_FIRST_HIDDEN_GROUP = 3
_DEFAULT_RGBA = (0.5, 0.5, 0.5, 1.0)
_ENDLESS_PLANE_METRES = 100.0
_PLANE_THICKNESS = 0.002
_MOST_GRID_LINES = 128


def frame_names(model: Any) -> list[str]:
    """One for each body. The first is `world`."""
    return [model.body(index).name or f"body {index}" for index in range(model.nbody)]


def scene_update(model: Any) -> Any:
    """An entity for each body, locked to the body's frame."""
    update, frames, entities = SceneUpdate(), frame_names(model), {}
    for kind, count in (("geom", model.ngeom), ("site", model.nsite)):
        for shape in map(getattr(model, kind), range(count)):
            colour, body = _colour(model, shape), int(shape.bodyid[0])
            if shape.group[0] < _FIRST_HIDDEN_GROUP and colour[3] > 0:
                if body not in entities:
                    entities[body] = update.entities.add(id=frames[body], frame_id=frames[body], frame_locked=True)
                _draw(
                    entities[body], model, shape, int(getattr(model, f"{kind}_dataid", [-1] * count)[shape.id]), colour
                )
    return update


def transforms(model: Any, poses: Sequence[Array], nanoseconds: Sequence[int]) -> Iterator[Any]:
    data, frames = mujoco.MjData(model), frame_names(model)
    for pose, time in zip(poses, nanoseconds, strict=True):
        apply_pose(model, data, pose)
        message = FrameTransforms()
        for frame, position, quaternion in list(zip(frames, data.xpos.tolist(), data.xquat.tolist(), strict=True))[1:]:
            transform = message.transforms.add(
                parent_frame_id=frames[0], child_frame_id=frame, translation=_xyz(position), rotation=_wxyz(quaternion)
            )
            transform.timestamp.FromNanoseconds(time)
        yield message


def _draw(entity: Any, model: Any, shape: Any, asset: int, colour: Array) -> None:
    """MuJoCo's sizes are half-lengths, and Foxglove's are whole ones."""
    kind, (a, b, c) = _GEOM(shape.type[0]), 2 * shape.size
    rgba = dict(zip("rgba", colour.tolist(), strict=True))

    def placed(along_z: float = 0.0) -> dict[str, Any]:
        offset = np.zeros(3)
        mujoco.mju_rotVecQuat(offset, np.array([0.0, 0.0, along_z]), shape.quat)
        return {"pose": {"position": _xyz(shape.pos + offset), "orientation": _wxyz(shape.quat)}, "color": rgba}

    if kind == _GEOM.mjGEOM_PLANE:
        size = (a or _ENDLESS_PLANE_METRES, b or _ENDLESS_PLANE_METRES, _PLANE_THICKNESS)
        entity.cubes.add(size=_xyz(size), **placed(-_PLANE_THICKNESS / 2))
    elif kind == _GEOM.mjGEOM_BOX:
        entity.cubes.add(size=_xyz((a, b, c)), **placed())
    elif kind in (_GEOM.mjGEOM_SPHERE, _GEOM.mjGEOM_ELLIPSOID):
        entity.spheres.add(size=_xyz((a, a, a) if kind == _GEOM.mjGEOM_SPHERE else (a, b, c)), **placed())
    elif kind in (_GEOM.mjGEOM_CYLINDER, _GEOM.mjGEOM_CAPSULE):
        entity.cylinders.add(size=_xyz((a, a, b)), bottom_scale=1, top_scale=1, **placed())
        for end in (-b / 2, b / 2) if kind == _GEOM.mjGEOM_CAPSULE else ():
            entity.spheres.add(size=_xyz((a, a, a)), **placed(end))
    elif kind == _GEOM.mjGEOM_HFIELD:
        points, faces = _terrain(model.hfield(asset))
        entity.triangles.add(points=list(map(_xyz, points)), indices=faces.ravel().tolist(), **placed())
    elif asset >= 0:
        mesh = model.mesh(asset)
        vertices = model.mesh_vert[mesh.vertadr[0] :][: mesh.vertnum[0]]
        content = glb(vertices, model.mesh_face[mesh.faceadr[0] :][: mesh.facenum[0]], colour)
        entity.models.add(data=content, media_type="model/gltf-binary", scale=_xyz((1, 1, 1)), **placed())


def _terrain(field: Any) -> tuple[Array, Array]:
    half_x, half_y, height, _ = field.size
    heights = field.data.reshape(field.nrow[0], field.ncol[0])
    rows, cols = (np.linspace(0, n - 1, min(n, _MOST_GRID_LINES)).round().astype(int) for n in heights.shape)
    x, y = np.meshgrid((2 * cols / cols[-1] - 1) * half_x, (2 * rows / rows[-1] - 1) * half_y)
    corner = np.arange(x.size).reshape(x.shape)[:-1, :-1].ravel()
    above = corner + len(cols)
    faces = np.stack([corner, corner + 1, above + 1, corner, above + 1, above], axis=1)
    return np.stack([x, y, heights[np.ix_(rows, cols)] * height], axis=-1).reshape(-1, 3), faces


def _colour(model: Any, shape: Any) -> Array:
    """As MuJoCo chooses it, with a texture as its mean colour."""
    colour: Array = shape.rgba.astype(float)
    if (material := int(shape.matid[0])) >= 0:
        if np.array_equal(shape.rgba, _DEFAULT_RGBA):
            colour = model.mat_rgba[material].astype(float)
        if (texture := model.mat_texid[material, int(mujoco.mjtTextureRole.mjTEXROLE_RGB)]) >= 0:
            channels = model.tex_nchannel[texture]
            pixels = model.tex_data[model.tex_adr[texture] :][
                : model.tex_width[texture] * model.tex_height[texture] * channels
            ]
            colour[:3] *= pixels.reshape(-1, channels)[:, :3].mean(axis=0) / 255
    return colour


def _xyz(values: Any) -> dict[str, float]:
    return dict(zip("xyz", map(float, values), strict=True))


def _wxyz(values: Any) -> dict[str, float]:
    return dict(zip("wxyz", map(float, values), strict=True))
