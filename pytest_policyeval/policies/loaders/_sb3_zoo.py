"""The config that RL Zoo saves beside its models."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...records.errors import PolicyEvalError, choices
from ..checkpoint_file import CheckpointFile
from ..plain_yaml import read_yaml

# They record episodes, or change only rewards in training.
_HARMLESS = ("Monitor", "VecMonitor", "RecordEpisodeStatistics", "VecCheckNan")


@dataclass(frozen=True)
class ZooConfig:
    folder: Path
    normalises: bool
    wrappers: tuple[str, ...]
    env_kwargs: Mapping[str, Any]


def zoo_config(file: CheckpointFile) -> ZooConfig | None:
    """A run keeps ENV/config.yml beside ENV.zip, best_model.zip and its other checkpoints."""
    own = file.path.with_suffix("") / "config.yml"
    run = [path for path in file.path.parent.glob("*/config.yml") if _is_run(path, file.path)]
    path = own if own.is_file() else run[0] if len(run) == 1 else None
    if path is None:
        return None
    config = _mapping(file.depends_on(path))
    normalise = config.get("normalize", False)
    if isinstance(normalise, str):
        # Python source, such as "dict(norm_obs=True, norm_reward=False)", which is not run.
        text = "".join(normalise.split())
        normalise = text != "False" and not any(f"norm_obs{joint}False" in text for joint in ("=", "':", '":'))
    elif isinstance(normalise, Mapping):
        normalise = normalise.get("norm_obs", True)
    wrappers = [*_names(config.get("env_wrapper")), *_names(config.get("vec_env_wrapper"))]
    wrappers += ["VecFrameStack"] if (config.get("frame_stack") or 1) != 1 else []
    arguments = _mapping(path.with_name("args.yml")) if path.with_name("args.yml").is_file() else {}
    env_kwargs = arguments.get("env_kwargs") or config.get("env_kwargs") or {}
    return ZooConfig(
        path.parent, bool(normalise), tuple(name for name in wrappers if name not in _HARMLESS), env_kwargs
    )


def missing_wrappers(config: ZooConfig, file: CheckpointFile) -> str:
    """A sentence on the wrappers that training had and the task lacks; empty if there are none."""
    present = {thing.__name__ for thing in file._simulation.parts.code}
    present |= {"VecFrameStack"} if "FrameStackObservation" in present else set()
    missing = [name for name in config.wrappers if name not in present]
    return f"It was trained with the wrapper {choices(missing)}, which the task lacks." if missing else ""


def _is_run(config: Path, model: Path) -> bool:
    return model.name == "best_model.zip" or model.name.startswith("rl_model_") or config.parent.name in model.stem


def _names(entry: Any) -> list[str]:
    if isinstance(entry, list | tuple | Mapping):
        return [name for item in entry for name in _names(item)]
    return [] if entry is None else [str(entry).rpartition(".")[2]]


def _mapping(path: Path) -> dict[str, Any]:
    content = read_yaml(path, "sb3")
    try:
        # An OrderedDict is stored as a list of one list of pairs.
        return dict(content[0] if isinstance(content, list | tuple) else content)
    except (TypeError, ValueError, IndexError):
        raise PolicyEvalError(f"{path} is not the config that RL Zoo writes. Restore it, or move it away.") from None
