"""The loader of the zips of Stable-Baselines3 and sb3-contrib."""

import inspect
import io
from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from pytest_policyeval.arrays.action_spaces import Continuous, Discrete
from pytest_policyeval.base.errors import PolicyEvalError, import_extra
from pytest_policyeval.policies.formats.checkpoint_file import CheckpointFile

from .archive import SHARED_LAYERS, Sb3Archive
from .policy import Preprocessing, Sb3Policy
from .training_wrappers import action_scale_warning
from .vecnormalize import normaliser
from .zoo import zoo_config
from .zoo_notices import missing_wrappers_warning, notice_differences

FORMAT = "Stable-Baselines3"
WHOLE_POLICY = True


def recognises(file: CheckpointFile) -> bool:
    """Tell whether the file is a zip from a model's `save()`."""
    return {"data", "policy.pth"} <= file._probe.members


def load(file: CheckpointFile) -> Any:
    """Rebuild the policy network, with the preprocessing that it was trained with."""
    import_extra("stable_baselines3", "sb3")
    archive = Sb3Archive(file)
    zoo = zoo_config(file)
    hint = (
        "Give the task the wrappers that it was trained with. If one was VecFrameStack, write frame_stack: N in "
        f"{file.path.stem}/config.yml beside the zip."
    )
    if zoo is not None:
        notice_differences(zoo, file)
        hint = missing_wrappers_warning(zoo, file)
    network = _network(archive)
    _compare_actions(file, network.action_space)
    if archive.trained_on_tensors and (text := action_scale_warning(network)):
        file._notice("other action bounds", text)
    normalise = normaliser(file, archive, zoo)
    if zoo is None:
        preprocessing = Preprocessing(normalise)
    else:
        preprocessing = Preprocessing(normalise, zoo.frames, zoo.normalises_frames)
    return Sb3Policy(network.to(file.device), preprocessing, archive.setting("exploration_rate"), hint)


def _network(archive: Sb3Archive) -> Any:
    """Build the policy network without the algorithm around it.

    The algorithm would need the pickled schedules, and would seed the global generators.
    """
    cls = archive.policy_class()
    keywords = archive.policy_keywords()
    accepted = {name for base in cls.__mro__ for name in inspect.signature(base.__init__).parameters}
    if "lr_schedule" in accepted:
        # A real optimizer takes seconds of imports to make.
        keywords |= {"lr_schedule": lambda progress: 0.0, "optimizer_class": lambda *args, **kwargs: None}
    if archive.setting("use_sde"):
        keywords["use_sde"] = True
    network = cls(archive.space("observation_space"), archive.space("action_space"), **keywords)
    weights = torch.load(io.BytesIO(archive.weights), map_location="cpu", weights_only=True)
    network.load_state_dict(_migrated(weights, network.state_dict()))
    return network


def _migrated(weights: dict[str, Any], wanted: Collection[str]) -> dict[str, Any]:
    """Rename the weights of older versions, as the libraries' own `load` does."""
    if any(name.startswith("mlp_extractor.shared_net.") and name not in wanted for name in weights):
        raise PolicyEvalError(SHARED_LAYERS)
    for name in wanted:
        # Before version 1.7, the shared feature extractor was saved under one name and not three.
        shared_name = name.partition("_")[2]
        if name.startswith(("pi_features_extractor.", "vf_features_extractor.")) and shared_name in weights:
            weights.setdefault(name, weights[shared_name])
        # Before sb3-contrib 1.7, ARS's linear policy was a single layer and not a sequence of one.
        old_name = name.replace("action_net.0.", "action_net.")
        if name not in weights and old_name in weights:
            weights[name] = weights.pop(old_name)
    return weights


def _compare_actions(file: CheckpointFile, trained: Any) -> None:
    """Refuse a model that was trained on other actions than the task's. Other bounds only get a notice."""
    space = file._simulation.actions
    # An act function stands between the two, and what it returns is checked in every step.
    if "act" in file._source.transforms or not isinstance(space, Continuous | Discrete):
        return
    trained_choices = _number_of_choices(trained)
    is_continuous = isinstance(space, Continuous)
    if trained.shape != space.low.shape or (trained_choices is None) != is_continuous:
        kind = "continuous" if is_continuous else "discrete"
        raise PolicyEvalError(
            f"it was trained on the actions {trained} of shape {trained.shape}, but the task's are {kind}, of shape "
            f"{space.low.shape}. Check that it was trained on this task."
        )
    if trained_choices is not None:
        task_choices = space.high - space.low + 1
        if np.any(trained_choices != task_choices):
            raise PolicyEvalError(f"it chooses among {trained_choices} actions, but the task has {task_choices}.")
    elif np.isfinite(space.low).all() and not np.allclose([trained.low, trained.high], [space.low, space.high]):
        file._notice(
            "other action bounds",
            f"It was trained on actions from {trained.low} to {trained.high}, but the task's run from {space.low} to "
            f"{space.high}. If training rescaled actions, the task must too.",
        )


def _number_of_choices(space: Any) -> Any:
    """Return how many values each action of a Gymnasium space has, or None if it is continuous."""
    # This is the dtype of MultiBinary, whose `n` is its shape.
    if space.dtype == np.int8:
        return 2
    return getattr(space, "nvec", getattr(space, "n", None))
