"""VecNormalize's statistics, which Stable-Baselines3 keeps outside the model's zip."""

import pickle
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from pytest_policyeval.arrays.trees import Array, Tree
from pytest_policyeval.base.errors import PolicyEvalError, choices
from pytest_policyeval.policies.files.archives import ZIP_MAGIC
from pytest_policyeval.policies.files.safe_pickle import read_pickle_safely
from pytest_policyeval.policies.formats.checkpoint_file import CheckpointFile

from .archive import Sb3Archive
from .tensornormalize import find_tensor_statistics, tensor_normaliser
from .training_wrappers import TASK_NORMALISES, task_normalises
from .zoo import ZooConfig

_CURE = "Name the file with normalize=PATH, as in --policy=model.zip,normalize=vecnormalize.pkl"


def normaliser(file: CheckpointFile, archive: Sb3Archive, zoo: ZooConfig | None) -> Callable[[Tree], Tree] | None:
    """A frozen function of observations, or None where training did not normalise them."""
    asked = file._normalize
    if asked == "none":
        return None
    path: Path | None
    if isinstance(asked, Path):
        path = asked
    elif not archive.trained_on_tensors:
        path = _find(file.path, archive, zoo)
    elif task_normalises(file._simulation):
        file._notice("task normalises", TASK_NORMALISES)
        return None
    else:
        path = find_tensor_statistics(file.path)
    if path is None:
        return None
    if not path.is_file():
        raise PolicyEvalError(f"its observation statistics, {path}, do not exist. {_CURE}.")
    with path.open("rb") as stream:
        if stream.read(len(ZIP_MAGIC)) == ZIP_MAGIC:
            return tensor_normaliser(file, path)
    try:
        state = read_pickle_safely(file.depends_on(path).read_bytes()).state
        if not state["norm_obs"]:
            return None
        moments, limit, epsilon = state["obs_rms"], state["clip_obs"], state["epsilon"]
        keyed = {key: rms.state for key, rms in (moments if isinstance(moments, dict) else {None: moments}).items()}
        scales = {key: (rms["mean"], np.sqrt(rms["var"] + epsilon)) for key, rms in keyed.items()}
    except (pickle.UnpicklingError, EOFError, AttributeError, KeyError, TypeError, ValueError):
        raise PolicyEvalError(f"{path} is damaged, or is not what VecNormalize.save() writes. {_CURE}.") from None

    def scaled(key: Any, values: Array) -> Array:
        if key not in scales:
            return values.copy()
        mean, deviation = scales[key]
        if mean.shape != values.shape[1:]:
            raise PolicyEvalError(f"{path} is for observations of shape {mean.shape}, not {values.shape[1:]}. {_CURE}.")
        result: Array = np.clip((values - mean) / deviation, -limit, limit).astype(np.float32)
        return result

    def normalise(observation: Tree) -> Tree:
        if isinstance(observation, dict) == (None in scales):
            raise PolicyEvalError(f"{path} is for another kind of observation than the task's. {_CURE}.")
        return (
            {k: scaled(k, v) for k, v in observation.items()}
            if isinstance(observation, dict)
            else scaled(None, observation)
        )

    return normalise


def _find(model: Path, archive: Sb3Archive, zoo: ZooConfig | None) -> Path | None:
    own = [f"{model.stem}{joint}{word}.pkl" for joint in "_." for word in ("vecnormalize", "vec_normalize")]
    own.append(re.sub(r"_(\d+_steps)$", r"_vecnormalize_\1", model.stem) + ".pkl")
    pickles = sorted(path for path in model.parent.glob("*.pkl") if _holds_statistics(path))
    used = _was_normalised(archive)
    if found := next((path for path in pickles if path.name in own), None):
        if used is False and archive.described("_last_original_obs") is None:
            raise PolicyEvalError(
                f"it was trained without VecNormalize, but {found.name} is beside it, perhaps from an earlier run. "
                "Remove that file, or say normalize=none."
            )
        return found
    # A config that is silent on normalisation does not overrule a zip that shows it.
    if zoo is not None and not (used and zoo.normalises is None):
        if zoo.normalises and not (zoo.folder / "vecnormalize.pkl").is_file():
            raise PolicyEvalError(
                f"its config.yml says that it was trained on normalised observations, but "
                f"{zoo.folder / 'vecnormalize.pkl'} is missing. Without it the policy would act on nonsense. {_CURE}."
            )
        return zoo.folder / "vecnormalize.pkl" if zoo.normalises else None
    if used is False:
        return None
    if len(pickles) == 1 and len(list(model.parent.glob("*.zip"))) <= 1 and not re.search(r"\d_steps", pickles[0].name):
        return pickles[0]
    # safety-stable-baselines adds a VecNormalize by itself, so its users seldom know that there is one to save.
    if used or pickles or archive.from_safety_library:
        beside = (
            f"it is not clear which of {choices(p.name for p in pickles)} is its own"
            if pickles
            else "there are none beside it"
        )
        raise PolicyEvalError(
            f"it {'was' if used else 'may have been'} trained with VecNormalize, whose statistics it needs, and "
            f"{beside}. {_CURE}, or say normalize=none if observations were not normalised."
        )
    return None


def _holds_statistics(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(256)
    return b"VecNormalize" in head or ("normalize" in path.name.lower())


def _was_normalised(archive: Sb3Archive) -> bool | None:
    """What the model's last observations give away; None where they do not tell."""
    last, original = archive.described("_last_obs"), archive.described("_last_original_obs")
    if last is None:
        # Loading a model and saving it again clears the one, and keeps the other.
        return True if original is not None and "buffer_size" not in archive else None
    if "buffer_size" not in archive:
        # On-policy algorithms keep an original only under VecNormalize.
        if original is None:
            return False
        pairs = zip(last.values(), original.values(), strict=True) if isinstance(last, dict) else [(last, original)]
        return not all(np.array_equal(*pair) for pair in pairs)
    space = archive.space("observation_space")
    if isinstance(last, np.ndarray) and hasattr(space, "low") and last.shape[1:] == space.shape:
        inside = [
            bool(((each >= space.low) & (each <= space.high)).all()) for each in (last, original) if each is not None
        ]
        return True if inside == [False, True] else None
    return None
