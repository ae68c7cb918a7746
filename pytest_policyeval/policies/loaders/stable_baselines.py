"""The zips of Stable-Baselines3 and sb3-contrib."""

import inspect
import io
from typing import Any

import numpy as np
import torch

from ...records.errors import PolicyEvalError, import_extra
from ...tasks.actions import Continuous, Discrete
from ..checkpoint_file import CheckpointFile
from ..sb3_policy import Sb3Policy
from ._sb3_archive import Sb3Archive
from ._sb3_statistics import normaliser
from ._sb3_zoo import missing_wrappers, zoo_config

FORMAT = "Stable-Baselines3"
WHOLE = True


def recognises(file: CheckpointFile) -> bool:
    return {"data", "policy.pth"} <= file._members


def load(file: CheckpointFile) -> Any:
    import_extra("stable_baselines3", "sb3")
    archive, zoo = Sb3Archive(file), zoo_config(file)
    lacking = "" if zoo is None else missing_wrappers(zoo, file)
    if lacking:
        file._notice("missing wrapper", lacking)
    given = getattr(file.task, "_env_kwargs", {})
    if zoo is not None and (other := {k: v for k, v in zoo.env_kwargs.items() if given.get(k) != v}):
        file._notice("other env_kwargs", f"It was trained with the env_kwargs {other}, which the task does not give.")
    network = _network(archive)
    _compare_actions(file, network.action_space)
    normalise = normaliser(file, archive, zoo)
    return Sb3Policy(network.to(file.device), normalise, archive.described("exploration_rate"), lacking)


def _network(archive: Sb3Archive) -> Any:
    """The policy alone. The algorithm around it would need the pickled schedules, and seeds the global generators."""
    cls, keywords = archive.policy_class(), archive.policy_keywords()
    accepted = {name for base in cls.__mro__ for name in inspect.signature(base.__init__).parameters}
    if "lr_schedule" in accepted:
        # A real optimizer takes seconds of imports to make.
        keywords |= {"lr_schedule": lambda progress: 0.0, "optimizer_class": lambda *args, **kwargs: None}
    if archive.described("use_sde"):
        keywords["use_sde"] = True
    network = cls(archive.space("observation_space"), archive.space("action_space"), **keywords)
    weights = torch.load(io.BytesIO(archive.weights), map_location="cpu", weights_only=True)
    for name in network.state_dict():
        # Before version 1.7, the shared feature extractor was saved under one name and not three.
        if name.startswith(("pi_features_extractor.", "vf_features_extractor.")) and name[3:] in weights:
            weights.setdefault(name, weights[name[3:]])
    network.load_state_dict(weights)
    return network


def _compare_actions(file: CheckpointFile, trained: Any) -> None:
    ours = file._simulation.actions
    if not isinstance(ours, Continuous | Discrete):
        return
    choices = getattr(trained, "nvec", getattr(trained, "n", None)) if trained.dtype != np.int8 else 2
    if trained.shape != ours.low.shape or (choices is None) != isinstance(ours, Continuous):
        kind = "continuous" if isinstance(ours, Continuous) else "discrete"
        raise PolicyEvalError(
            f"it was trained on the actions {trained} of shape {trained.shape}, but the task's are {kind}, of shape "
            f"{ours.low.shape}. Check that it was trained on this task."
        )
    if choices is not None:
        if np.any(choices != ours.high - ours.low + 1):
            raise PolicyEvalError(f"it chooses among {choices} actions, but the task has {ours.high - ours.low + 1}.")
    elif np.isfinite(ours.low).all() and not np.allclose([trained.low, trained.high], [ours.low, ours.high]):
        file._notice(
            "other action bounds",
            f"It was trained on actions from {trained.low} to {trained.high}, but the task's run from {ours.low} to "
            f"{ours.high}. If training rescaled actions, the task must too.",
        )
