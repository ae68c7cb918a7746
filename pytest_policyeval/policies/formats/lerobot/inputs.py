"""From a task's observations to the batch that a LeRobot preprocessor takes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from pytest_policyeval.arrays.trees import Array, Tree
from pytest_policyeval.base.errors import PolicyEvalError

TEXT = "task"
_PREFIX = "observation."
# What LeRobot's Gymnasium environments call its features. Any other name only gains the prefix.
_ALIASES = {"agent_pos": "state", "pixels": "image"}


@dataclass(frozen=True)
class Inputs:
    # For one episode. Images are (channels, height, width).
    shapes: Mapping[str, tuple[int, ...]]
    images: frozenset[str]
    # From the training dataset's names to the policy's.
    renames: Mapping[str, str]

    def batch(self, observation: Tree) -> dict[str, Any]:
        given = self._named(observation)
        missing = [f"{name} {shape}" for name, shape in self.shapes.items() if name not in given]
        if missing:
            raise PolicyEvalError(
                f"the policy needs {', '.join(missing)}, but the task observes {_described(given)}. "
                "Observe a dict with the policy's names."
            )
        return {name: self._converted(name, key, value) for name, (key, value) in given.items()}

    def _named(self, observation: Tree) -> dict[str, tuple[str, Any]]:
        """The task's key and value for each of LeRobot's names."""
        if not isinstance(observation, Mapping):
            name = next(iter(self.shapes)) if len(self.shapes) == 1 else "one array"
            return {name: ("one array", observation)}
        given: dict[str, tuple[str, Any]] = {}
        for key, value in _flattened(observation):
            name = _feature_name(key)
            name = self.renames.get(name, name)
            if name in given:
                raise PolicyEvalError(f"the task's {given[name][0]} and {key} both stand for {name}. Leave one out.")
            given[name] = key, value
        return given

    def _converted(self, name: str, key: str, value: Any) -> Any:
        if name == TEXT:
            if not _is_text(value):
                raise PolicyEvalError(f"the task's {key} must be the instruction: one string for each episode.")
            return value
        if name not in self.shapes:
            return _tensor(value) if isinstance(value, np.ndarray) else value
        shape = self.shapes[name]
        wanted = str(shape)
        fits = isinstance(value, np.ndarray) and value.shape[1:] == shape
        if name in self.images:
            channels_last = (*shape[1:], shape[0])
            wanted = f"uint8 {channels_last}, or floats from 0 to 1 of shape {shape}"
            if isinstance(value, np.ndarray) and value.dtype == np.uint8:
                fits = value.shape[1:] == channels_last
            elif fits:
                # An image of one channel may be a depth, which has no such limit.
                fits = value.dtype.kind == "f" and not (shape[0] == 3 and (value.min() < 0 or value.max() > 1))
        if not fits:
            raise PolicyEvalError(
                f"the policy takes {name} as {wanted}, but the task observes {_described({name: (key, value)})}. "
                "Check that the checkpoint was trained on this task."
            )
        return _tensor(value)


def _flattened(observation: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in observation.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _feature_name(key: str) -> str:
    if key == TEXT or key.startswith(_PREFIX):
        return key
    if key.startswith("pixels."):
        return f"{_PREFIX}images.{key.removeprefix('pixels.')}"
    return _PREFIX + _ALIASES.get(key, key)


def _tensor(value: Array) -> torch.Tensor:
    tensor = torch.from_numpy(np.array(value, np.float32, order="C"))
    return tensor.movedim(-1, 1).contiguous() / 255 if value.dtype == np.uint8 and value.ndim == 4 else tensor


def _is_text(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _described(given: Mapping[str, tuple[str, Any]]) -> str:
    def kind(value: Any) -> str:
        if not isinstance(value, np.ndarray):
            return "text" if _is_text(value) else f"a {type(value).__name__}"
        span = f" from {value.min():.3g} to {value.max():.3g}" if value.ndim == 4 and value.dtype.kind == "f" else ""
        return f"{value.dtype} {value.shape[1:]}{span}"

    return ", ".join(f"{key} as {kind(value)}" for key, value in given.values()) or "nothing"
