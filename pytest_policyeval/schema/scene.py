"""This module defines an episode's 3D scene, as report.html plays it. Lengths are in metres, with z up."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

Vector = Sequence[float]


class Shape(NamedTuple):
    """A shape is fixed to a body."""

    body: int
    # "plane", "box", "sphere", "cylinder", or the key of a mesh.
    form: str
    # What stretches the form, which reaches from -1 to 1.
    scale: Vector
    # In the body's frame: a position, and then a quaternion with w first.
    pose: Vector
    rgba: Vector


class Mesh(NamedTuple):
    """A mesh is stored as little-endian 16-bit integers."""

    # Three signed coordinates for each point, in which 32,767 stands for 1.
    points: bytes
    # Three unsigned indices for each triangle.
    triangles: bytes


class Arrow(NamedTuple):
    """An arrow shows a push from step `start` to step `end`."""

    body: int
    # The centre of mass, in the body's frame.
    tail: Vector
    direction: Vector
    start: float
    end: float


class View(NamedTuple):
    """A view is where the camera starts. Its angles are in degrees, as MuJoCo's are."""

    azimuth: float
    elevation: float
    distance: float
    # The bodies whose mean position it looks at.
    followed: Sequence[int]


class Scene(NamedTuple):
    """A scene holds a model's shapes, and where its bodies were."""

    shapes: Sequence[Shape]
    meshes: Mapping[str, Mesh]
    # Each body's pose at the start.
    start: Sequence[Vector]
    moving: Sequence[int]
    steps: Sequence[int]
    # For each of `steps`, the pose of each moving body, as little-endian 32-bit floats.
    poses: bytes
    arrows: Sequence[Arrow]
    view: View
