"""The settings in a Stable-Baselines3 zip, read without running the pickles that they are stored as."""

import base64
import importlib
import io
import json
import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.policies.files.archives import ZIP_MAGIC, open_archive
from pytest_policyeval.policies.files.safe_pickle import Placeholder, read_pickle_safely
from pytest_policyeval.policies.formats.checkpoint_file import CheckpointFile

_KNOWN_HOMES = ("stable_baselines3.", "sb3_contrib.", "torch.nn.modules.")
# Settings that only training uses, or that later versions dropped.
_UNUSED = ("optimizer_class", "optimizer_kwargs", "device", "sde_net_arch")
SHARED_LAYERS = (
    "its actor and critic share layers, which Stable-Baselines3 1.8 and later cannot build. "
    "Export it to ONNX or TorchScript with the version that trained it."
)


class _NeedsCode(Exception):
    pass


class Sb3Archive:
    def __init__(self, file: CheckpointFile) -> None:
        self._file = file
        with open_archive(file.path) as archive:
            self._data = json.loads(archive.read("data"))
            self.weights = archive.read("policy.pth")
        # The weights are an archive of their own.
        if self.weights.startswith(ZIP_MAGIC):
            open_archive(io.BytesIO(self.weights)).close()

    def __contains__(self, name: str) -> bool:
        return name in self._data

    @property
    def from_safety_library(self) -> bool:
        """Whether safety-stable-baselines saved it."""
        return "_tensor_path" in self._data

    @property
    def trained_on_tensors(self) -> bool:
        """Whether it was trained on one of safety-stable-baselines' tensor environments."""
        return self._data.get("_tensor_path") is True

    def described(self, name: str) -> Any:
        pickled = self._pickled(name)
        return self._data.get(name) if pickled is None else read_pickle_safely(pickled)

    def policy_class(self) -> Any:
        return self._real("policy_class", self.described("policy_class"))

    def policy_keywords(self) -> dict[str, Any]:
        described = {key: value for key, value in (self.described("policy_kwargs") or {}).items() if key not in _UNUSED}
        keywords = {key: value for key, value in self._real("policy_kwargs", described).items() if key not in _UNUSED}
        layers = keywords.get("net_arch")
        # Before version 1.8, separate actor and critic layers were a dict inside a list.
        if isinstance(layers, list) and any(isinstance(layer, dict) for layer in layers):
            if not isinstance(layers[0], dict):
                raise PolicyEvalError(SHARED_LAYERS)
            keywords["net_arch"] = layers[0]
        return keywords

    def space(self, name: str) -> Any:
        return _space(self.described(name))

    def _pickled(self, name: str) -> bytes | None:
        entry = self._data.get(name)
        return base64.b64decode(entry[":serialized:"]) if isinstance(entry, dict) and ":serialized:" in entry else None

    def _real(self, name: str, described: Any) -> Any:
        try:
            return _with_known_classes(described)
        except _NeedsCode as needed:
            self._file._require_trust(f"its {name} holds {needed}")
        return pickle.loads(self._pickled(name) or b"")


def _with_known_classes(value: Any) -> Any:
    """Network classes of Stable-Baselines3 and torch are looked up by name. Anything else is someone's code."""
    if isinstance(value, Mapping):
        return {key: _with_known_classes(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_with_known_classes, value))
    if isinstance(value, Placeholder):
        raise _NeedsCode("pickled code" if value.module.startswith("cloudpickle") else f"a pickled {value.name}")
    if isinstance(value, type) and issubclass(value, Placeholder):
        if value.module.startswith(_KNOWN_HOMES):
            try:
                found = getattr(importlib.import_module(value.module), value.name, None)
            except ModuleNotFoundError as error:
                raise PolicyEvalError(
                    f"it needs {error.name}. Install pytest-policyeval with its [sb3] extra."
                ) from None
            if isinstance(found, type) and issubclass(found, torch.nn.Module):
                return found
        raise _NeedsCode(f"{value.module}.{value.name}")
    return value


def _space(described: Any) -> Any:
    """A Gymnasium space from one that gym or Gymnasium pickled."""
    from gymnasium import spaces

    state = getattr(described, "state", {})
    match getattr(described, "name", None):
        case "Box":
            return spaces.Box(np.array(state["low"]), np.array(state["high"]), dtype=state["low"].dtype.type)
        case "Discrete":
            return spaces.Discrete(int(state["n"]), start=int(state.get("start", 0)))
        case "MultiDiscrete":
            return spaces.MultiDiscrete(state["nvec"])
        case "MultiBinary":
            return spaces.MultiBinary(state["n"])
        case "Dict":
            # Pairs keep their order, which is the order of the network's inputs. A dict would be sorted.
            return spaces.Dict([(key, _space(part)) for key, part in state["spaces"].items()])
        case other:
            raise PolicyEvalError(
                f"it was trained on a space of the kind {other}, which is not supported. Write a load function."
            )
