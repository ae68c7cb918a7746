"""This module turns a captured episode into the scene that report.html plays. It needs no OpenGL."""

from collections.abc import Iterator
from typing import Any

import mujoco
import numpy as np

from pytest_policyeval.arrays.trees import Array
from pytest_policyeval.schema.scene import Arrow, Mesh, Scene, Shape, View
from pytest_policyeval.tasks.mujoco_common.poses import apply_pose

from .arrows import PushArrow
from .capture import Capture, evenly_spaced
from .page_meshes import PackedMesh, packed_mesh
from .shapes import (
    NO_ASSET,
    VisibleShape,
    first_outside_camera,
    mesh_triangles,
    shifted_position,
    terrain,
    visible_shapes,
)

_GEOM = mujoco.mjtGeom
_MOST_POSE_BYTES = 300_000
_FEWEST_STEPS = 50
_ENDLESS_PLANE_METRES = 500.0
# The camera's distance, as a multiple of the radius of what moves.
_NEAREST, _FARTHEST = 3.2, 5.0


def scene_of(capture: Capture) -> Scene | None:
    """Return a capture's scene, or None if it has no MuJoCo model or its simulation was broken from the start."""
    model = capture.model
    if model is None:
        return None
    data = mujoco.MjData(model)
    poses = np.empty((len(capture.poses), model.nbody, 7), "<f4")
    for index, pose in enumerate(capture.poses):
        apply_pose(model, data, pose)
        # A simulation that diverged may lie beyond the range of 32 bits.
        poses[index] = np.clip(np.hstack([data.xpos, data.xquat]), -1e9, 1e9)
    moving = np.flatnonzero((poses != poses[0]).any(axis=(0, 2)))
    bytes_per_step = max(1, poses[0, moving].nbytes)
    steps_that_fit = _MOST_POSE_BYTES // bytes_per_step
    kept = evenly_spaced(len(poses), max(_FEWEST_STEPS, steps_that_fit))

    packer = _MeshPacker(model)
    shapes = [shape for visible in visible_shapes(model) for shape in _shapes_of(visible, packer)]
    apply_pose(model, data, capture.poses[0])
    view = _first_view(model, data)
    numbers: list[Any] = [[view.azimuth, view.elevation, view.distance], poses.ravel()]
    for shape in shapes:
        numbers += [shape.scale, shape.pose, shape.rgba]
    if not np.isfinite(np.concatenate(numbers)).all():
        return None
    return Scene(
        shapes=shapes,
        meshes=packer.meshes(),
        start=poses[0].tolist(),
        moving=moving.tolist(),
        steps=[capture.steps[index] for index in kept],
        poses=poses[kept][:, moving].tobytes(),
        arrows=[_arrow(model, push) for push in capture.pushes],
        view=view,
    )


class _MeshPacker:
    """A mesh packer packs each of a model's meshes and height fields once."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._packed: dict[tuple[bool, int], PackedMesh] = {}

    def packed(self, asset: int, *, is_terrain: bool) -> PackedMesh:
        if (is_terrain, asset) not in self._packed:
            if is_terrain:
                points, triangles = terrain(self._model.hfield(asset))
            else:
                points, triangles = mesh_triangles(self._model, asset)
            self._packed[is_terrain, asset] = packed_mesh(points, triangles)
        return self._packed[is_terrain, asset]

    def meshes(self) -> dict[str, Mesh]:
        return {each.key: each.mesh for each in self._packed.values()}


def _shapes_of(visible: VisibleShape, packer: _MeshPacker) -> Iterator[Shape]:
    """Yield the shapes that show one geom or site."""
    shape, asset, colour = visible
    kind = _GEOM(shape.type[0])
    size = shape.size.tolist()

    def placed(form: str, scale: list[float], along_z: float = 0.0) -> Shape:
        pose = [*shifted_position(shape, along_z).tolist(), *shape.quat.tolist()]
        return Shape(int(shape.bodyid[0]), form, scale, pose, colour.tolist())

    if kind == _GEOM.mjGEOM_PLANE:
        yield placed("plane", [size[0] or _ENDLESS_PLANE_METRES, size[1] or _ENDLESS_PLANE_METRES, 1])
    elif kind == _GEOM.mjGEOM_BOX:
        yield placed("box", size)
    elif kind == _GEOM.mjGEOM_SPHERE:
        yield placed("sphere", [size[0]] * 3)
    elif kind == _GEOM.mjGEOM_ELLIPSOID:
        yield placed("sphere", size)
    elif kind in (_GEOM.mjGEOM_CYLINDER, _GEOM.mjGEOM_CAPSULE):
        radius, half_length = size[:2]
        yield placed("cylinder", [radius, radius, half_length])
        if kind == _GEOM.mjGEOM_CAPSULE:
            for end in (-half_length, half_length):
                yield placed("sphere", [radius] * 3, end)
    elif asset != NO_ASSET:
        packed = packer.packed(asset, is_terrain=kind == _GEOM.mjGEOM_HFIELD)
        yield placed(packed.key, packed.scale)


def _arrow(model: Any, push: PushArrow) -> Arrow:
    body = model.body(push.body)
    direction = push.force / np.linalg.norm(push.force)
    return Arrow(body.id, body.ipos.tolist(), direction.tolist(), float(push.start), float(push.end))


def _first_view(model: Any, data: Any) -> View:
    """Look at what can move, from where the model's own camera does."""
    can_move = model.body_weldid > 0
    followed = np.flatnonzero(can_move)
    if not len(followed):
        followed = np.arange(model.nbody)
    azimuth, elevation = model.vis.global_.azimuth, model.vis.global_.elevation
    radius = _radius(model, data, followed) or model.stat.extent / 2
    distance = min(1.5 * model.stat.extent, _FARTHEST * radius)
    camera = first_outside_camera(model)
    if camera is not None:
        x, y, z = -data.cam_xmat[camera].reshape(3, 3)[:, 2]
        up = data.cam_xmat[camera].reshape(3, 3)[:, 1]
        # A camera that looks straight down faces the way that its picture's top does.
        azimuth = np.degrees(np.arctan2(y - z * up[1], x - z * up[0]))
        elevation = np.degrees(np.arcsin(np.clip(z, -1, 1)))
        distance = np.linalg.norm(data.cam_xpos[camera] - data.xpos[followed].mean(axis=0))
    distance = max(distance, _NEAREST * radius)
    return View(float(azimuth), float(np.clip(elevation, -89, -8)), float(distance), followed.tolist())


def _radius(model: Any, data: Any, bodies: Array) -> float:
    """Return how far the geoms of some bodies reach from those bodies' mean position."""
    geoms = np.isin(model.geom_bodyid, bodies)
    distances = np.linalg.norm(data.geom_xpos[geoms] - data.xpos[bodies].mean(axis=0), axis=1)
    return float((distances + model.geom_rbound[geoms]).max(initial=0))
