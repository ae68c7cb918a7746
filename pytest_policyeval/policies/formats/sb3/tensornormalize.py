"""Loading the statistics of safety-stable-baselines' `TensorVecNormalize`, which are outside the zip."""

import pickle
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from pytest_policyeval.arrays.trees import Array, Tree
from pytest_policyeval.base.errors import PolicyEvalError, choices
from pytest_policyeval.policies.files.archives import check_archive
from pytest_policyeval.policies.formats.checkpoint_file import CheckpointFile

_ADVICE = "Name the file with normalize=PATH, as in --policy=model.zip,normalize=tensornormalize.pt"
# The file stores neither of these. They are the values that the library's own load() uses.
_EPSILON = 1e-8
_CLIP = 10.0


def find_tensor_statistics(model: Path) -> Path:
    """Return the statistics of a model that was trained on a tensor environment."""
    own = [f"{model.stem}_tensornormalize.pt"]
    if steps := re.search(r"(\d+)_steps$", model.stem):
        own.append(f"tensornorm_{steps[1]}.pt")
    elif model.stem == "final_model" or len(list(model.parent.glob("*.zip"))) <= 1:
        own.append("tensornormalize.pt")
    for name in own:
        if model.with_name(name).is_file():
            return model.with_name(name)
    others = sorted(path.name for path in model.parent.glob("*tensornorm*.pt"))
    beside = "there are none beside it"
    if others:
        beside = f"it is not clear that any of {choices(others)} is its own"
    raise PolicyEvalError(
        f"its zip does not say whether it was trained with normalize_obs=True. If so it needs the statistics that "
        f"model.env.save() writes, and {beside}. {_ADVICE}, or say normalize=none if observations were not normalised."
    )


def tensor_normaliser(file: CheckpointFile, path: Path) -> Callable[[Tree], Tree]:
    """Return a function that normalises observations with the statistics in `path`."""
    check_archive(file.depends_on(path))
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
        mean = state["obs_mean"]
        deviation = torch.sqrt(state["obs_var"] + _EPSILON)
    except (pickle.UnpicklingError, RuntimeError, KeyError, IndexError, TypeError):
        raise PolicyEvalError(
            f"{path} is damaged, or is not what TensorVecNormalize.save() writes. {_ADVICE}."
        ) from None

    def normalise(observation: Tree) -> Array:
        if not isinstance(observation, np.ndarray) or observation.shape[1:] != mean.shape:
            raise PolicyEvalError(
                f"{path} is for observations of shape {tuple(mean.shape)}, not the task's. {_ADVICE}."
            )
        scaled = (torch.tensor(observation, dtype=torch.float32) - mean) / deviation
        result: Array = scaled.clamp(-_CLIP, _CLIP).numpy()
        return result

    return normalise
