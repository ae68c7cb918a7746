"""What LeRobot lets pass with a warning or in silence: weights that did not load, and absent statistics."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors
import torch

from pytest_policyeval.base.errors import PolicyEvalError, choices, some_choices


def check_weights(policy: torch.nn.Module, files: Sequence[Path]) -> None:
    """Values are compared, since some policies catch their own loading errors even when told to be strict."""
    tensors = policy.state_dict()
    loaded, unused = set(), []
    for path in files:
        with safetensors.safe_open(path, "pt") as saved:
            for name in saved.keys():  # noqa: SIM118
                # Ports of openpi's models are stored without the prefix.
                own = tensors.get(name, tensors.get(f"model.{name}"))
                if own is None:
                    unused.append(name)
                elif _same(own, saved.get_tensor(name)):
                    loaded.add(_memory(own))
    # Tied weights are saved under one of their names.
    missing = [name for name, own in tensors.items() if own.numel() and _memory(own) not in loaded]
    problems = [f"the policy's {some_choices(missing)} did not come from the file"] if missing else []
    problems += [f"the policy has no place for {some_choices(unused)}"] if unused else []
    if problems:
        raise PolicyEvalError(
            f"its weights do not all load: {', and '.join(problems)}. Check that config.json belongs to these weights, "
            "and use the LeRobot release that saved them."
        )


def check_statistics(pipeline: Any, features: Mapping[str, Any], modes: Mapping[str, Any]) -> None:
    """`modes` is the config's normalisation for each type of feature."""
    normalisers = [step for step in pipeline.steps if hasattr(step, "norm_map")]
    lacking = [name for step in normalisers for name in _scaled(features, step.norm_map) if _lacks(step, name)]
    # Some policies normalise in a step of their own, which then has state.
    if not normalisers and not any(step.state_dict() for step in pipeline.steps):
        lacking = _scaled(features, modes)
    if lacking:
        raise PolicyEvalError(
            f"its {pipeline.name} has no usable statistics for {choices(lacking)}, so the policy would run without its "
            "normalisation. Save the processors that it was trained with, made with the dataset's statistics."
        )


def _scaled(features: Mapping[str, Any], modes: Mapping[str, Any]) -> list[str]:
    return [name for name, feature in features.items() if modes.get(feature.type, "IDENTITY") != "IDENTITY"]


def _lacks(step: Any, name: str) -> bool:
    only = getattr(step, "normalize_observation_keys", None)
    if only is not None and name != "action" and name not in only:
        return False
    found = [value for key, value in step.state_dict().items() if key.rpartition(".")[0] == name]
    return name not in step.features or not found or not all(value.isfinite().all() for value in found)


def _same(own: torch.Tensor, saved: torch.Tensor) -> bool:
    return own.shape == saved.shape and torch.allclose(own, saved.to(own), rtol=0, atol=0, equal_nan=True)


def _memory(tensor: torch.Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.numel()
