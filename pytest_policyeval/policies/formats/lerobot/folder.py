"""The files of a LeRobot checkpoint, read without the library."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.policies.formats.checkpoint_file import CheckpointFile

_RAW, _EMA = "pretrained_model", "pretrained_model_ema"
_CONFIG, _BEFORE, _AFTER = "config.json", "policy_preprocessor.json", "policy_postprocessor.json"
_WEIGHTS = "model.safetensors"


@dataclass(frozen=True)
class Saved:
    folder: Path
    config: dict[str, Any]
    # The steps of the preprocessor and of the postprocessor.
    before: list[dict[str, Any]]
    after: list[dict[str, Any]]
    weights: list[Path]


def model_folder(path: Path) -> Path | None:
    return next((folder for folder in (path, path / _RAW) if _holds_policy(folder)), None)


def choose_folder(file: CheckpointFile) -> Path:
    """The folder of the raw or the EMA weights, as asked."""
    folder = model_folder(file.path)
    assert folder is not None
    if file.weights == "raw":
        return folder
    if folder.is_symlink():
        folder = folder.resolve()
    if folder.name == _EMA:
        return folder
    # Beside a folder of another name, it would be the average of some other policy.
    if folder.name != _RAW or not folder.with_name(_EMA).is_dir():
        raise PolicyEvalError(
            f"it has no EMA weights, which LeRobot keeps in {_EMA} beside {_RAW}. "
            "Copy the whole step folder, or leave out weights=ema."
        )
    return file.depends_on(folder.with_name(_EMA))


def read_saved(folder: Path) -> Saved:
    """Every file is looked for here, because LeRobot asks the Hugging Face Hub for some that it does not find."""
    config = _json(_part(folder, _CONFIG))
    if (folder / "adapter_config.json").is_file():
        raise PolicyEvalError(
            "it holds a PEFT adapter, whose base model is not part of the checkpoint. Merge the adapter into the "
            "model and save that."
        )
    if missing := [name for name in (_BEFORE, _AFTER) if not (folder / name).is_file()]:
        raise PolicyEvalError(
            f"it has no {' and no '.join(missing)}, so the policy would run without its normalisation. Copy the whole "
            "folder. If it is from before LeRobot 0.4, convert it with "
            "python -m lerobot.processor.migrate_policy_normalization."
        )
    before, after = (_json(_part(folder, name))["steps"] for name in (_BEFORE, _AFTER))
    for step in (*before, *after):
        if "state_file" in step:
            _part(folder, step["state_file"])
    names = [_WEIGHTS]
    if not (folder / _WEIGHTS).is_file() and (index := folder / f"{_WEIGHTS}.index.json").is_file():
        names = sorted(set(_json(index)["weight_map"].values()))
    return Saved(folder, config, before, after, [_part(folder, name) for name in names])


def _holds_policy(folder: Path) -> bool:
    try:
        config = json.loads((folder / _CONFIG).read_bytes())
    except (OSError, ValueError):
        # Claimed all the same, so that the error can name the file that is lost or damaged.
        return (folder / _BEFORE).is_file()
    return isinstance(config, dict) and {"type", "input_features", "output_features"} <= config.keys()


def _part(folder: Path, name: str) -> Path:
    path = folder / name
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise PolicyEvalError(f"it names {name}, which is outside its folder and so is not hashed. Save it again.")
    if not path.is_file():
        raise PolicyEvalError(f"{folder.name} has no {name}, which the policy needs. Copy the whole folder.")
    with path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            raise PolicyEvalError(f"its {name} is a Git LFS pointer. Run git lfs pull.")
    return path


def _json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise PolicyEvalError(f"its {path.name} was cut off or damaged ({error}). Save or copy it again.") from None
