"""Checks for what LeRobot lets pass silently or with a warning: unloaded weights and missing statistics."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors
import torch

from pytest_policyeval.base.errors import PolicyEvalError, choices, some_choices


def check_weights(policy: torch.nn.Module, files: Sequence[Path]) -> None:
    """Refuse a policy whose weights are not exactly those in its safetensors files.

    The values are compared, since some policies catch their own loading errors even in strict mode.
    """
    tensors = policy.state_dict()
    loaded = set()
    unused = []
    for path in files:
        with safetensors.safe_open(path, "pt") as saved:
            for name in saved.keys():  # noqa: SIM118
                # Ports of openpi's models are stored without the prefix.
                own = tensors.get(name, tensors.get(f"model.{name}"))
                if own is None:
                    unused.append(name)
                elif _equal(own, saved.get_tensor(name)):
                    loaded.add(_storage_id(own))
    # Tied weights are saved under one of their names.
    missing = [name for name, own in tensors.items() if own.numel() and _storage_id(own) not in loaded]
    problems = []
    if missing:
        problems.append(f"the policy's {some_choices(missing)} did not come from the file")
    if unused:
        problems.append(f"the policy has no place for {some_choices(unused)}")
    if problems:
        raise PolicyEvalError(
            f"its weights do not all load: {', and '.join(problems)}. Check that config.json belongs to these weights, "
            "and use the LeRobot release that saved them."
        )


def check_statistics(pipeline: Any, features: Mapping[str, Any], modes: Mapping[str, Any]) -> None:
    """Refuse a processor that lacks the statistics of a feature that it should normalise.

    Args:
        pipeline: The preprocessor or the postprocessor.
        features: The features that pass through it, by name.
        modes: The config's kind of normalisation for each type of feature.
    """
    normalisers = [step for step in pipeline.steps if hasattr(step, "norm_map")]
    lacking = []
    for step in normalisers:
        for name in _normalised_features(features, step.norm_map):
            if _lacks_statistics(step, name):
                lacking.append(name)
    # Some policies normalise in a step of their own, which then has state.
    if not normalisers and not any(step.state_dict() for step in pipeline.steps):
        lacking = _normalised_features(features, modes)
    if lacking:
        raise PolicyEvalError(
            f"its {pipeline.name} has no usable statistics for {choices(lacking)}, so the policy would run without its "
            "normalisation. Save the processors that it was trained with, made with the dataset's statistics."
        )


def _normalised_features(features: Mapping[str, Any], modes: Mapping[str, Any]) -> list[str]:
    return [name for name, feature in features.items() if modes.get(feature.type, "IDENTITY") != "IDENTITY"]


def _lacks_statistics(step: Any, name: str) -> bool:
    only = getattr(step, "normalize_observation_keys", None)
    if only is not None and name != "action" and name not in only:
        return False
    found = [value for key, value in step.state_dict().items() if key.rpartition(".")[0] == name]
    return name not in step.features or not found or not all(value.isfinite().all() for value in found)


def _equal(own: torch.Tensor, saved: torch.Tensor) -> bool:
    return own.shape == saved.shape and torch.allclose(own, saved.to(own), rtol=0, atol=0, equal_nan=True)


def _storage_id(tensor: torch.Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.numel()
