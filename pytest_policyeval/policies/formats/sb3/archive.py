"""Reading the settings in a Stable-Baselines3 zip, without running the pickles that store them."""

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

_KNOWN_MODULES = ("stable_baselines3.", "sb3_contrib.", "torch.nn.modules.")
# Settings that only training uses, or that later versions dropped.
_UNUSED_SETTINGS = ("optimizer_class", "optimizer_kwargs", "device", "sde_net_arch")
SHARED_LAYERS = (
    "its actor and critic share layers, which Stable-Baselines3 1.8 and later cannot build. "
    "Export it to ONNX or TorchScript with the version that trained it."
)


class _NeedsCode(Exception):
    """A setting cannot be rebuilt without unpickling it. The message names what it holds."""


class Sb3Archive:
    """The settings and the weights in a model's zip.

    Args:
        file: The checkpoint.
    """

    def __init__(self, file: CheckpointFile) -> None:
        self._file = file
        with open_archive(file.path) as archive:
            self._data = json.loads(archive.read("data"))
            self.weights = archive.read("policy.pth")
        # The weights are an archive of their own, whose size must be checked too.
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

    def setting(self, name: str) -> Any:
        """Return a setting, with a `Placeholder` for each pickled object, or None if it is absent."""
        pickled = self._pickled(name)
        if pickled is None:
            return self._data.get(name)
        return read_pickle_safely(pickled)

    def policy_class(self) -> Any:
        """Return the class of the policy network."""
        return self._resolve("policy_class", self.setting("policy_class"))

    def policy_keywords(self) -> dict[str, Any]:
        """Return the keywords for the policy class, without those that only training uses."""
        # They are dropped before resolving, so that a custom optimizer needs no trust. They are
        # dropped again afterwards, because unpickling brings them back.
        keywords = _without_unused(self.setting("policy_kwargs") or {})
        keywords = _without_unused(self._resolve("policy_kwargs", keywords))
        layers = keywords.get("net_arch")
        # Before version 1.8, separate actor and critic layers were a dict inside a list.
        if isinstance(layers, list) and any(isinstance(layer, dict) for layer in layers):
            if not isinstance(layers[0], dict):
                raise PolicyEvalError(SHARED_LAYERS)
            keywords["net_arch"] = layers[0]
        return keywords

    def space(self, name: str) -> Any:
        """Return the `observation_space` or the `action_space` as a Gymnasium space."""
        return _space(self.setting(name))

    def _pickled(self, name: str) -> bytes | None:
        entry = self._data.get(name)
        if isinstance(entry, dict) and ":serialized:" in entry:
            return base64.b64decode(entry[":serialized:"])
        return None

    def _resolve(self, name: str, value: Any) -> Any:
        """Replace a setting's placeholders with known classes, or else unpickle it if it is trusted."""
        try:
            return _with_known_classes(value)
        except _NeedsCode as needed:
            self._file._require_trust(f"its {name} holds {needed}")
        return pickle.loads(self._pickled(name) or b"")


def _without_unused(keywords: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in keywords.items() if key not in _UNUSED_SETTINGS}


def _with_known_classes(value: Any) -> Any:
    """Replace the placeholders of known network classes. Raise `_NeedsCode` for any other placeholder."""
    if isinstance(value, Mapping):
        return {key: _with_known_classes(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_with_known_classes, value))
    if isinstance(value, Placeholder):
        if value.module.startswith("cloudpickle"):
            raise _NeedsCode("pickled code")
        raise _NeedsCode(f"a pickled {value.name}")
    if isinstance(value, type) and issubclass(value, Placeholder):
        return _network_class(value.module, value.name)
    return value


def _network_class(module: str, name: str) -> type[torch.nn.Module]:
    """Look up a network class of Stable-Baselines3, sb3-contrib or torch."""
    if module.startswith(_KNOWN_MODULES):
        try:
            found = getattr(importlib.import_module(module), name, None)
        except ModuleNotFoundError as error:
            raise PolicyEvalError(f"it needs {error.name}. Install pytest-policyeval with its [sb3] extra.") from None
        if isinstance(found, type) and issubclass(found, torch.nn.Module):
            return found
    raise _NeedsCode(f"{module}.{name}")


def _space(placeholder: Any) -> Any:
    """Build a Gymnasium space from the placeholder of one that gym or Gymnasium pickled."""
    from gymnasium import spaces

    state = getattr(placeholder, "state", {})
    match getattr(placeholder, "name", None):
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
