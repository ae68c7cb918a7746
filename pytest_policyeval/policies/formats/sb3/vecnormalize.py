"""Finding and applying VecNormalize's statistics, which Stable-Baselines3 keeps outside the zip."""

import pickle
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pytest_policyeval.arrays.trees import Array, Tree
from pytest_policyeval.base.errors import PolicyEvalError, choices
from pytest_policyeval.policies.files.archives import ZIP_MAGIC
from pytest_policyeval.policies.files.probe import FileProbe
from pytest_policyeval.policies.files.safe_pickle import read_pickle_safely
from pytest_policyeval.policies.formats.checkpoint_file import CheckpointFile

from .archive import Sb3Archive
from .tensornormalize import find_tensor_statistics, tensor_normaliser
from .training_wrappers import TASK_NORMALISES, task_normalises
from .zoo import ZooConfig

_ADVICE = "Name the file with normalize=PATH, as in --policy=model.zip,normalize=vecnormalize.pkl"


class _Scale(NamedTuple):
    mean: Array
    deviation: Array


class _Normaliser:
    """Normalises observations as a frozen VecNormalize does.

    Args:
        path: The file of statistics, for messages.
        state: The attributes of the pickled VecNormalize.
    """

    def __init__(self, path: Path, state: dict[str, Any]) -> None:
        self._path = path
        self._clip = state["clip_obs"]
        statistics = state["obs_rms"]
        if not isinstance(statistics, dict):
            statistics = {None: statistics}
        # The scales by observation key. An observation that is one array has the key None.
        self._scales = {}
        for key, moments in statistics.items():
            deviation = np.sqrt(moments.state["var"] + state["epsilon"])
            self._scales[key] = _Scale(moments.state["mean"], deviation)

    def __call__(self, observation: Tree) -> Tree:
        expects_dict = None not in self._scales
        if isinstance(observation, dict) != expects_dict:
            raise PolicyEvalError(f"{self._path} is for another kind of observation than the task's. {_ADVICE}.")
        if expects_dict:
            return {key: self._scale(key, values) for key, values in observation.items()}
        return self._scale(None, observation)

    def _scale(self, key: str | None, values: Array) -> Array:
        if key not in self._scales:
            return values.copy()
        mean, deviation = self._scales[key]
        if mean.shape != values.shape[1:]:
            raise PolicyEvalError(
                f"{self._path} is for observations of shape {mean.shape}, not {values.shape[1:]}. {_ADVICE}."
            )
        result: Array = np.clip((values - mean) / deviation, -self._clip, self._clip).astype(np.float32)
        return result


def normaliser(file: CheckpointFile, archive: Sb3Archive, zoo: ZooConfig | None) -> Callable[[Tree], Tree] | None:
    """Return the function that normalises observations as in training, or None if training did not."""
    path = _statistics_path(file, archive, zoo)
    if path is None:
        return None
    if not path.is_file():
        raise PolicyEvalError(f"its observation statistics, {path}, do not exist. {_ADVICE}.")
    # TensorVecNormalize saves with torch, which writes a zip. VecNormalize writes a plain pickle.
    if FileProbe(path).head.startswith(ZIP_MAGIC):
        return tensor_normaliser(file, path)
    try:
        state = read_pickle_safely(file.depends_on(path).read_bytes()).state
        if not state["norm_obs"]:
            return None
        return _Normaliser(path, state)
    except (pickle.UnpicklingError, EOFError, AttributeError, KeyError, TypeError, ValueError):
        raise PolicyEvalError(f"{path} is damaged, or is not what VecNormalize.save() writes. {_ADVICE}.") from None


def _statistics_path(file: CheckpointFile, archive: Sb3Archive, zoo: ZooConfig | None) -> Path | None:
    option = file._normalize
    if option == "none":
        return None
    if isinstance(option, Path):
        return option
    if not archive.trained_on_tensors:
        return _find_statistics(file.path, archive, zoo)
    if task_normalises(file._simulation):
        file._notice("task normalises", TASK_NORMALISES)
        return None
    return find_tensor_statistics(file.path)


def _find_statistics(model: Path, archive: Sb3Archive, zoo: ZooConfig | None) -> Path | None:
    """Find a model's statistics: by their name, then by RL Zoo's config, then as the only ones there."""
    pickles = sorted(path for path in model.parent.glob("*.pkl") if _holds_statistics(path))
    was_normalised = _was_normalised(archive)
    named_after_model = [path for path in pickles if path.name in _usual_names(model)]
    if named_after_model:
        path = named_after_model[0]
        if was_normalised is False and archive.setting("_last_original_obs") is None:
            raise PolicyEvalError(
                f"it was trained without VecNormalize, but {path.name} is beside it, perhaps from an earlier run. "
                "Remove that file, or say normalize=none."
            )
        return path
    # A config that is silent on normalisation does not overrule a zip that shows it.
    if zoo is not None and not (was_normalised and zoo.normalises is None):
        return _zoo_statistics(zoo)
    if was_normalised is False:
        return None
    is_only_model = len(list(model.parent.glob("*.zip"))) <= 1
    if len(pickles) == 1 and is_only_model and not re.search(r"\d_steps", pickles[0].name):
        return pickles[0]
    # safety-stable-baselines adds a VecNormalize by itself, so its users seldom know to save one.
    if was_normalised or pickles or archive.from_safety_library:
        raise _missing_statistics_error(was_normalised, pickles)
    return None


def _usual_names(model: Path) -> list[str]:
    """Return the names that a model's own statistics may have."""
    endings = ("_vecnormalize", "_vec_normalize", ".vecnormalize", ".vec_normalize")
    names = [f"{model.stem}{ending}.pkl" for ending in endings]
    # CheckpointCallback saves NAME_vecnormalize_100_steps.pkl beside NAME_100_steps.zip.
    names.append(re.sub(r"_(\d+_steps)$", r"_vecnormalize_\1", model.stem) + ".pkl")
    return names


def _zoo_statistics(zoo: ZooConfig) -> Path | None:
    if not zoo.normalises:
        return None
    path = zoo.folder / "vecnormalize.pkl"
    if not path.is_file():
        raise PolicyEvalError(
            f"its config.yml says that it was trained on normalised observations, but {path} is missing. "
            f"Without it the policy would act on nonsense. {_ADVICE}."
        )
    return path


def _missing_statistics_error(was_normalised: bool | None, pickles: list[Path]) -> PolicyEvalError:
    verb = "was" if was_normalised else "may have been"
    problem = "there are none beside it"
    if pickles:
        problem = f"it is not clear which of {choices(path.name for path in pickles)} is its own"
    return PolicyEvalError(
        f"it {verb} trained with VecNormalize, whose statistics it needs, and {problem}. "
        f"{_ADVICE}, or say normalize=none if observations were not normalised."
    )


def _holds_statistics(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(256)
    return b"VecNormalize" in head or "normalize" in path.name.lower()


def _was_normalised(archive: Sb3Archive) -> bool | None:
    """Infer from the model's last observations whether they were normalised. None means unknown."""
    last = archive.setting("_last_obs")
    original = archive.setting("_last_original_obs")
    if "buffer_size" not in archive:
        return _on_policy_was_normalised(last, original)
    if last is None:
        return None
    # Off-policy algorithms always keep an original, so only values outside the space give proof.
    space = archive.space("observation_space")
    is_box = isinstance(last, np.ndarray) and hasattr(space, "low") and last.shape[1:] == space.shape
    if is_box and original is not None and _is_inside(original, space) and not _is_inside(last, space):
        return True
    return None


def _on_policy_was_normalised(last: Any, original: Any) -> bool | None:
    # On-policy algorithms keep an original observation only under VecNormalize.
    if last is None:
        # Loading a model and saving it again clears the last observation, but keeps the original.
        if original is None:
            return None
        return True
    if original is None:
        return False
    if isinstance(last, dict):
        pairs = zip(last.values(), original.values(), strict=True)
        return not all(np.array_equal(*pair) for pair in pairs)
    return not np.array_equal(last, original)


def _is_inside(observation: Array, space: Any) -> bool:
    return bool(((observation >= space.low) & (observation <= space.high)).all())
