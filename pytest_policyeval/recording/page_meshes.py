"""This module makes meshes small enough for report.html."""

from typing import NamedTuple

import numpy as np

from pytest_policyeval.arrays.trees import Array
from pytest_policyeval.schema.scene import Mesh
from pytest_policyeval.tasks.fingerprint.code import short_hash

# A height field of 128 lines each way fits.
_MOST_TRIANGLES = 33_000
_MOST_POINTS = 20_000
# The cells along a mesh's longest side, in each try at making it coarser.
_GRIDS = (96, 48, 24, 12)
# Points are stored as 16-bit integers. static/forms.js divides by the same number.
_INT16_MAX = 32_767


class PackedMesh(NamedTuple):
    """A packed mesh reaches from -1 to 1, and `scale` gives it back its size in metres along each axis."""

    # Equal meshes have equal keys.
    key: str
    mesh: Mesh
    scale: list[float]


def packed_mesh(points: Array, triangles: Array) -> PackedMesh:
    """Return a mesh in the form that the page stores, made coarser if it is too large."""
    points, triangles = _small_enough(points, triangles)
    scale = np.maximum(np.abs(points).max(axis=0), 1e-9)
    mesh = Mesh(np.round(points / scale * _INT16_MAX).astype("<i2").tobytes(), triangles.astype("<u2").tobytes())
    return PackedMesh(short_hash(mesh.points + mesh.triangles), mesh, scale.tolist())


def _small_enough(points: Array, triangles: Array) -> tuple[Array, Array]:
    coarse_points, coarse_triangles = points, triangles
    for cells in _GRIDS:
        if len(coarse_points) <= _MOST_POINTS and len(coarse_triangles) <= _MOST_TRIANGLES:
            break
        coarse_points, coarse_triangles = _merged_in_cells(points, triangles, cells)
    return coarse_points, coarse_triangles


def _merged_in_cells(points: Array, triangles: Array, cells: int) -> tuple[Array, Array]:
    """Replace the points in each cell of a grid by their mean, and drop the triangles that collapse."""
    places = ((points - points.min(axis=0)) * (cells / np.ptp(points, axis=0).max())).astype(int)
    _, merged = np.unique(np.ravel_multi_index(tuple(places.T), (cells + 1,) * 3), return_inverse=True)
    means = np.stack([np.bincount(merged, axis) / np.bincount(merged) for axis in points.T], axis=1)
    corners = merged[triangles]
    has_area = (corners != np.roll(corners, 1, axis=1)).all(axis=1)
    return means, corners[has_area]
