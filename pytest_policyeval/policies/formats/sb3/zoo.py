"""The config that RL Zoo saves beside its models."""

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
    name: str
    keywords: Mapping[str, Any]


@dataclass(frozen=True)
class ZooConfig:
    folder: Path
    # None where the config does not say.
    normalises: bool | None
    # How many frames were stacked, and whether they were normalised before that.
    frames: int
    normalises_frames: bool
    # Those that the task must have. The stacking of frames is not among them.
    wrappers: tuple[Wrapper, ...]
    env_id: str | None
    env_kwargs: Mapping[str, Any]


def zoo_config(file: CheckpointFile) -> ZooConfig | None:
    """A run keeps ENV/config.yml beside ENV.zip, best_model.zip and its other checkpoints."""
    own = file.path.with_suffix("") / "config.yml"
    run = [path for path in file.path.parent.glob("*/config.yml") if _is_run(path, file.path)]
    path = own if own.is_file() else run[0] if len(run) == 1 else None
    if path is None:
        return None
    config = _mapping(file.depends_on(path))
    normalise = config.get("normalize")
    if isinstance(normalise, str):
        # Python source, such as "dict(norm_obs=True, norm_reward=False)", which is not run.
        text = "".join(normalise.split())
        normalise = text != "False" and not any(f"norm_obs{joint}False" in text for joint in ("=", "':", '":'))
    elif isinstance(normalise, Mapping):
        normalise = normalise.get("norm_obs", True)
    wrappers = _wrappers(config.get("env_wrapper"))
    # RL Zoo wraps in this order: env_wrapper, vec_env_wrapper, normalize, frame_stack.
    frames = _count(path, config.get("frame_stack") or 1)
    normalises_frames = frames > 1
    for wrapper in _wrappers(config.get("vec_env_wrapper")):
        if wrapper.name == "VecFrameStack" and frames == 1:
            frames = _count(path, wrapper.keywords.get("n_stack"))
        else:
            wrappers.append(wrapper)
    arguments = _mapping(path.with_name("args.yml")) if path.with_name("args.yml").is_file() else {}
    env_id = arguments.get("env")
    if not isinstance(env_id, str):
        # The folder is named after the environment.
        env_id = path.parent.name if re.search(r"-v\d+$", path.parent.name) else None
    return ZooConfig(
        folder=path.parent,
        normalises=None if normalise is None else bool(normalise),
        frames=frames,
        normalises_frames=normalises_frames,
        wrappers=tuple(wrappers),
        env_id=env_id,
        env_kwargs=arguments.get("env_kwargs") or config.get("env_kwargs") or {},
    )


def _is_run(config: Path, model: Path) -> bool:
    return model.name == "best_model.zip" or model.name.startswith("rl_model_") or config.parent.name in model.stem


def _wrappers(entry: Any) -> list[Wrapper]:
    """Read a class's name, a mapping of that name to keywords, or a list of these."""
    if entry is None:
        return []
    if isinstance(entry, list | tuple):
        return [wrapper for item in entry for wrapper in _wrappers(item)]
    named = entry if isinstance(entry, Mapping) else {entry: None}
    return [Wrapper(str(name).rpartition(".")[2], keywords or {}) for name, keywords in named.items()]


def _count(path: Path, frames: Any) -> int:
    if not isinstance(frames, int) or frames < 1:
        raise PolicyEvalError(f"{path} stacks {frames!r} frames. Write the whole number that training used.")
    return frames


def _mapping(path: Path) -> dict[str, Any]:
    content = read_yaml(path, "sb3")
    try:
        # An OrderedDict is stored as a list of one list of pairs.
        return dict(content[0] if isinstance(content, list | tuple) else content)
    except (TypeError, ValueError, IndexError):
        raise PolicyEvalError(f"{path} is not the config that RL Zoo writes. Restore it, or move it away.") from None
