"""This module turns scenes into data for static/scene.js, with each model and each mesh stored once."""

import base64
import json
from collections.abc import Sequence
from typing import Any

from pytest_policyeval.schema.scene import Scene, Shape, Vector

# This limits the meshes and the poses of the whole page.
_SCENE_BYTES = 24_000_000


class SceneStore:
    """A scene store collects what the page's scenes share."""

    def __init__(self) -> None:
        self.models: dict[str, Any] = {}
        self.meshes: dict[str, Any] = {}
        self._model_keys: dict[str, str] = {}
        self._bytes_left = _SCENE_BYTES

    def admit(self, scenes: Sequence[Scene]) -> bool:
        """Take room for all of these scenes, or return False if the page has none left."""
        new = {key: mesh for scene in scenes for key, mesh in scene.meshes.items() if key not in self.meshes}
        size = sum(len(scene.poses) for scene in scenes)
        size += sum(len(mesh.points) + len(mesh.triangles) for mesh in new.values())
        if size > self._bytes_left:
            return False
        self._bytes_left -= size
        for key, mesh in new.items():
            self.meshes[key] = {"points": _encoded(mesh.points), "triangles": _encoded(mesh.triangles)}
        return True

    def data_of(self, scene: Scene) -> dict[str, Any]:
        """Return the data of a scene that was admitted."""
        shapes = [_shape_data(shape) for shape in scene.shapes]
        key = self._model_keys.setdefault(json.dumps(shapes), str(len(self._model_keys)))
        self.models[key] = shapes
        return {
            "model": key,
            "start": [_rounded(pose) for pose in scene.start],
            "moving": scene.moving,
            "steps": scene.steps,
            "poses": _encoded(scene.poses),
            "arrows": [arrow._asdict() for arrow in scene.arrows],
            "view": scene.view._asdict(),
        }


def _shape_data(shape: Shape) -> dict[str, Any]:
    rounded = shape._replace(scale=_rounded(shape.scale), pose=_rounded(shape.pose), rgba=_rounded(shape.rgba))
    return rounded._asdict()


def _encoded(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _rounded(values: Vector) -> list[float]:
    return [float(f"{value:.6g}") for value in values]
