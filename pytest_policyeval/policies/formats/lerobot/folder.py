"""Finding and reading the files of a LeRobot checkpoint, without the library."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.policies.files.probe import GIT_LFS_MAGIC
from pytest_policyeval.policies.formats.checkpoint_file import CheckpointFile

_RAW = "pretrained_model"
_EMA = "pretrained_model_ema"
_CONFIG = "config.json"
_PREPROCESSOR = "policy_preprocessor.json"
_POSTPROCESSOR = "policy_postprocessor.json"
_WEIGHTS = "model.safetensors"


@dataclass(frozen=True)
class SavedPolicy:
    """The settings in a `pretrained_model` folder, and the paths of its weights."""

    folder: Path
    config: dict[str, Any]
    preprocessor_steps: list[dict[str, Any]]
    postprocessor_steps: list[dict[str, Any]]
    weights: list[Path]


def model_folder(path: Path) -> Path | None:
    """Return `path` or its `pretrained_model`, whichever holds a policy, or None if neither does."""
    for folder in (path, path / _RAW):
        if _holds_policy(folder):
            return folder
    return None


def choose_folder(file: CheckpointFile) -> Path:
    """Return the folder of the raw or the EMA weights, as the user asked."""
    folder = model_folder(file.path)
    assert folder is not None
    if file.weights == "raw":
        return folder
    if folder.is_symlink():
        folder = folder.resolve()
    if folder.name == _EMA:
        return folder
    # An EMA folder beside a folder of any other name is the average of some other policy.
    if folder.name != _RAW or not folder.with_name(_EMA).is_dir():
        raise PolicyEvalError(
            f"it has no EMA weights, which LeRobot keeps in {_EMA} beside {_RAW}. "
            "Copy the whole step folder, or leave out weights=ema."
        )
    return file.depends_on(folder.with_name(_EMA))


def read_saved_policy(folder: Path) -> SavedPolicy:
    """Read a folder's settings, and check that every file that they name is there.

    LeRobot itself would ask the Hugging Face Hub for some files that it does not find.
    """
    config = _read_json(_required_file(folder, _CONFIG))
    if (folder / "adapter_config.json").is_file():
        raise PolicyEvalError(
            "it holds a PEFT adapter, whose base model is not part of the checkpoint. Merge the adapter into the "
            "model and save that."
        )
    missing = [name for name in (_PREPROCESSOR, _POSTPROCESSOR) if not (folder / name).is_file()]
    if missing:
        raise PolicyEvalError(
            f"it has no {' and no '.join(missing)}, so the policy would run without its normalisation. Copy the whole "
            "folder. If it is from before LeRobot 0.4, convert it with "
            "python -m lerobot.processor.migrate_policy_normalization."
        )
    preprocessor_steps = _read_json(_required_file(folder, _PREPROCESSOR))["steps"]
    postprocessor_steps = _read_json(_required_file(folder, _POSTPROCESSOR))["steps"]
    for step in (*preprocessor_steps, *postprocessor_steps):
        if "state_file" in step:
            _required_file(folder, step["state_file"])
    return SavedPolicy(folder, config, preprocessor_steps, postprocessor_steps, _weight_files(folder))


def _weight_files(folder: Path) -> list[Path]:
    """Return the one safetensors file, or the shards that an index lists."""
    names = [_WEIGHTS]
    index = folder / f"{_WEIGHTS}.index.json"
    if not (folder / _WEIGHTS).is_file() and index.is_file():
        names = sorted(set(_read_json(index)["weight_map"].values()))
    return [_required_file(folder, name) for name in names]


def _holds_policy(folder: Path) -> bool:
    try:
        config = json.loads((folder / _CONFIG).read_bytes())
    except (OSError, ValueError):
        # The folder is still recognised, so that the error can name the missing or damaged file.
        return (folder / _PREPROCESSOR).is_file()
    return isinstance(config, dict) and {"type", "input_features", "output_features"} <= config.keys()


def _required_file(folder: Path, name: str) -> Path:
    path = folder / name
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise PolicyEvalError(f"it names {name}, which is outside its folder and so is not hashed. Save it again.")
    if not path.is_file():
        raise PolicyEvalError(f"{folder.name} has no {name}, which the policy needs. Copy the whole folder.")
    with path.open("rb") as file:
        if file.read(64).startswith(GIT_LFS_MAGIC):
            raise PolicyEvalError(f"its {name} is a Git LFS pointer. Run git lfs pull.")
    return path


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise PolicyEvalError(f"its {path.name} was cut off or damaged ({error}). Save or copy it again.") from None
