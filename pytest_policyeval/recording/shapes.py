"""This module lists what there is to see in a MuJoCo model. It needs no OpenGL."""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import mujoco
import numpy as np

from pytest_policyeval.arrays.trees import Array

NO_ASSET = -1
# MuJoCo's own viewer hides the groups from here on, which usually hold collision shapes.
_FIRST_HIDDEN_GROUP = 3
_DEFAULT_RGBA = (0.5, 0.5, 0.5, 1.0)
_MAX_GRID_LINES = 128


class VisibleShape(NamedTuple):
    """A visible shape is a geom or a site that is drawn, with its RGBA colour."""

    # A geom or a site.
    shape: Any
    # The id of its mesh or height field.
    asset: int
    colour: Array


def copy_to_show(model: Any) -> Any:
    """Return a copy of a model. If its robot has only hidden collision shapes, those are visible in it."""
    shown = copy.copy(model)
    can_move = model.body_weldid[model.geom_bodyid] > 0
    if not (model.geom_group[can_move] < _FIRST_HIDDEN_GROUP).any():
        shown.geom_group[can_move] = 0
    return shown


def visible_shapes(model: Any) -> Iterator[VisibleShape]:
    """Yield the geoms and sites that are neither in a hidden group nor transparent."""
    first_hidden = _FIRST_HIDDEN_GROUP
    if model.nskin:
        # A skin is not drawn, so the collision shapes under it stand for it.
        first_hidden += 1
    for shape, asset in _shapes(model):
        colour = _colour(model, shape)
        if shape.group[0] < first_hidden and colour[3] > 0:
            yield VisibleShape(shape, asset, colour)


def shifted_position(shape: Any, along_z: float) -> Array:
    """Return the point `along_z` metres along a geom's or a site's own z axis, in its body's frame."""
    offset = np.zeros(3)
    mujoco.mju_rotVecQuat(offset, np.array([0.0, 0.0, along_z]), shape.quat)
    position: Array = shape.pos + offset
    return position


def mesh_triangles(model: Any, mesh_id: int) -> tuple[Array, Array]:
    """Return a mesh's points, and the point indices of each triangle."""
    mesh = model.mesh(mesh_id)
    first_vertex = mesh.vertadr[0]
    first_face = mesh.faceadr[0]
    vertices = model.mesh_vert[first_vertex : first_vertex + mesh.vertnum[0]]
    return vertices, model.mesh_face[first_face : first_face + mesh.facenum[0]]


def first_outside_camera(model: Any) -> int | None:
    """Return the model's first camera that is not fixed to a moving body."""
    is_fixed = model.cam_mode == int(mujoco.mjtCamLight.mjCAMLIGHT_FIXED)
    is_on_the_robot = is_fixed & (model.body_weldid[model.cam_bodyid] > 0)
    outside = np.flatnonzero(~is_on_the_robot)
    if not len(outside):
        return None
    return int(outside[0])


def _shapes(model: Any) -> Iterator[tuple[Any, int]]:
    """Yield each geom and site, with the id of its mesh or height field."""
    for index in range(model.ngeom):
        yield model.geom(index), int(model.geom_dataid[index])
    # Only some releases of MuJoCo let a site have a mesh.
    site_assets = getattr(model, "site_dataid", [NO_ASSET] * model.nsite)
    for index in range(model.nsite):
        yield model.site(index), int(site_assets[index])


def terrain(field: Any) -> tuple[Array, Array]:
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
