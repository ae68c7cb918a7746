"""Converting a task's observations to the batch that a LeRobot preprocessor takes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from pytest_policyeval.arrays.trees import Array, Tree
from pytest_policyeval.base.errors import PolicyEvalError

# The key of the instruction in LeRobot's batches.
TEXT = "task"
_PREFIX = "observation."
# What LeRobot's Gymnasium environments call its features. Any other name only gains the prefix.
_ALIASES = {"agent_pos": "state", "pixels": "image"}


class _Observed(NamedTuple):
    """One part of an observation, with the task's own key for it."""

    key: str
    value: Any


@dataclass(frozen=True)
class Inputs:
    """The input features of a LeRobot policy.

    Args:
        shapes: Each feature's shape for one episode. Images are (channels, height, width).
        images: The names of the features that are images.
        renames: The policy's name for each name in the training dataset that differs.
    """

    shapes: Mapping[str, tuple[int, ...]]
    images: frozenset[str]
    renames: Mapping[str, str]

    def batch(self, observation: Tree) -> dict[str, Any]:
        """Check a batch of observations, and return it as tensors under the policy's names."""
        observed = self._by_feature_name(observation)
        missing = [f"{name} {shape}" for name, shape in self.shapes.items() if name not in observed]
        if missing:
            found = ", ".join(_describe(part) for part in observed.values()) or "nothing"
            raise PolicyEvalError(
                f"the policy needs {', '.join(missing)}, but the task observes {found}. "
                "Observe a dict with the policy's names."
            )
        return {name: self._convert(name, part) for name, part in observed.items()}

    def _by_feature_name(self, observation: Tree) -> dict[str, _Observed]:
        if not isinstance(observation, Mapping):
            name = "one array"
            if len(self.shapes) == 1:
                (name,) = self.shapes
            return {name: _Observed("one array", observation)}
        observed: dict[str, _Observed] = {}
        for key, value in _flattened(observation):
            name = _feature_name(key)
            name = self.renames.get(name, name)
            if name in observed:
                raise PolicyEvalError(
                    f"the task's {observed[name].key} and {key} both stand for {name}. Leave one out."
                )
            observed[name] = _Observed(key, value)
        return observed

    def _convert(self, name: str, part: _Observed) -> Any:
        if name == TEXT:
            if not _is_text(part.value):
                raise PolicyEvalError(f"the task's {part.key} must be the instruction: one string for each episode.")
            return part.value
        if name in self.shapes:
            self._check(name, part)
        if isinstance(part.value, np.ndarray):
            return _tensor(part.value)
        return part.value

    def _check(self, name: str, part: _Observed) -> None:
        shape = self.shapes[name]
        if name in self.images:
            expected = f"uint8 {_channels_last(shape)}, or floats from 0 to 1 of shape {shape}"
            fits = _is_image(part.value, shape)
        else:
            expected = str(shape)
            fits = isinstance(part.value, np.ndarray) and part.value.shape[1:] == shape
        if not fits:
            raise PolicyEvalError(
                f"the policy takes {name} as {expected}, but the task observes {_describe(part)}. "
                "Check that the checkpoint was trained on this task."
            )


def _channels_last(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[1:], shape[0])


def _is_image(value: Any, shape: tuple[int, ...]) -> bool:
    """Tell whether a batch holds uint8 images with channels last, or float images with channels first."""
    if not isinstance(value, np.ndarray):
        return False
    if value.dtype == np.uint8:
        return bool(value.shape[1:] == _channels_last(shape))
    if value.dtype.kind != "f" or value.shape[1:] != shape:
        return False
    # Only colours must be from 0 to 1. An image of one channel may be a depth map.
    return not (shape[0] == 3 and (value.min() < 0 or value.max() > 1))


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
    if value.dtype == np.uint8 and value.ndim == 4:
        # LeRobot takes images with channels first, from 0 to 1.
        return tensor.movedim(-1, 1).contiguous() / 255
    return tensor


def _is_text(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _describe(part: _Observed) -> str:
    key, value = part
    if _is_text(value):
        return f"{key} as text"
    if not isinstance(value, np.ndarray):
        return f"{key} as a {type(value).__name__}"
    text = f"{key} as {value.dtype} {value.shape[1:]}"
    if value.ndim == 4 and value.dtype.kind == "f":
        text += f" from {value.min():.3g} to {value.max():.3g}"
    return text
