"""Reading the config that RL Zoo saves beside its models."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.policies.files.safe_yaml import read_yaml
from pytest_policyeval.policies.formats.checkpoint_file import CheckpointFile


@dataclass(frozen=True)
class Wrapper:
    """A wrapper in a config: its class's name, without the module, and its keywords."""

    name: str
    keywords: Mapping[str, Any]


@dataclass(frozen=True)
class ZooConfig:
    """How an RL Zoo run set up its training environment.

    Args:
        folder: The folder that holds config.yml.
        normalises: Whether observations were normalised, or None if the config does not say.
        frames: How many frames were stacked.
        normalises_frames: Whether frames were normalised before they were stacked.
        wrappers: The wrappers that the task must have. Frame stacking is not among them.
        env_id: The environment's id, if it is known.
        env_kwargs: The keywords that the environment was made with.
    """

    folder: Path
    normalises: bool | None
    frames: int
    normalises_frames: bool
    wrappers: tuple[Wrapper, ...]
    env_id: str | None
    env_kwargs: Mapping[str, Any]


def zoo_config(file: CheckpointFile) -> ZooConfig | None:
    """Return the config of the RL Zoo run that a model belongs to, or None if it has none."""
    path = _find_config(file.path)
    if path is None:
        return None
    config = _read_mapping(file.depends_on(path))
    wrappers = _wrappers(config.get("env_wrapper"))
    # RL Zoo wraps in this order: env_wrapper, vec_env_wrapper, normalize, frame_stack.
    frames = _frame_count(path, config.get("frame_stack") or 1)
    normalises_frames = frames > 1
    for wrapper in _wrappers(config.get("vec_env_wrapper")):
        if wrapper.name == "VecFrameStack" and frames == 1:
            frames = _frame_count(path, wrapper.keywords.get("n_stack"))
        else:
            wrappers.append(wrapper)
    arguments = {}
    if path.with_name("args.yml").is_file():
        arguments = _read_mapping(path.with_name("args.yml"))
    return ZooConfig(
        folder=path.parent,
        normalises=_normalises_observations(config.get("normalize")),
        frames=frames,
        normalises_frames=normalises_frames,
        wrappers=tuple(wrappers),
        env_id=_env_id(arguments, path.parent),
        env_kwargs=arguments.get("env_kwargs") or config.get("env_kwargs") or {},
    )


def _find_config(model: Path) -> Path | None:
    """Find ENV/config.yml, which a run keeps beside ENV.zip, best_model.zip and its other checkpoints."""
    own = model.with_suffix("") / "config.yml"
    if own.is_file():
        return own
    has_zoo_name = model.name == "best_model.zip" or model.name.startswith("rl_model_")
    configs = [path for path in model.parent.glob("*/config.yml") if has_zoo_name or path.parent.name in model.stem]
    if len(configs) != 1:
        return None
    return configs[0]


def _normalises_observations(setting: Any) -> bool | None:
    if isinstance(setting, str):
        # This is Python source, such as "dict(norm_obs=True, norm_reward=False)", which is not run.
        text = "".join(setting.split())
        turned_off = ("norm_obs=False", "norm_obs':False", 'norm_obs":False')
        return text != "False" and not any(spelling in text for spelling in turned_off)
    if isinstance(setting, Mapping):
        setting = setting.get("norm_obs", True)
    if setting is None:
        return None
    return bool(setting)


def _env_id(arguments: Mapping[str, Any], folder: Path) -> str | None:
    env_id = arguments.get("env")
    if isinstance(env_id, str):
        return env_id
    # The folder is named after the environment.
    if re.search(r"-v\d+$", folder.name):
        return folder.name
    return None


def _wrappers(entry: Any) -> list[Wrapper]:
    """Read a class's name, a mapping of that name to keywords, or a list of these."""
    if entry is None:
        return []
    if isinstance(entry, list | tuple):
        return [wrapper for item in entry for wrapper in _wrappers(item)]
    if not isinstance(entry, Mapping):
        entry = {entry: None}
    return [Wrapper(str(name).rpartition(".")[2], keywords or {}) for name, keywords in entry.items()]


def _frame_count(path: Path, frames: Any) -> int:
    if not isinstance(frames, int) or frames < 1:
        raise PolicyEvalError(f"{path} stacks {frames!r} frames. Write the whole number that training used.")
    return frames


def _read_mapping(path: Path) -> dict[str, Any]:
    content = read_yaml(path, "sb3")
    try:
        if isinstance(content, list | tuple):
            # An OrderedDict is stored as a list of one list of pairs.
            content = content[0]
        return dict(content)
    except (TypeError, ValueError, IndexError):
        raise PolicyEvalError(f"{path} is not the config that RL Zoo writes. Restore it, or move it away.") from None
