"""Finding where the task differs from the environment that an RL Zoo run was trained on."""

import re
from typing import Any

import numpy as np

from pytest_policyeval.base.errors import choices
from pytest_policyeval.policies.formats.checkpoint_file import CheckpointFile

from .training_wrappers import PASSIVE_WRAPPERS, wrapper_names
from .zoo import ZooConfig


def notice_differences(config: ZooConfig, file: CheckpointFile) -> None:
    """Add a notice for each difference in wrappers, their settings, keywords or the environment's id."""
    if lacking := missing_wrappers_warning(config, file):
        file._notice("missing wrapper", lacking)
    if settings := _other_settings(config, file):
        file._notice(
            "other wrapper settings", f"It was trained with {'; '.join(settings)}. Give the task training's values."
        )
    given = getattr(file.task, "_env_kwargs", {})
    other = {key: value for key, value in config.env_kwargs.items() if given.get(key) != value}
    if other:
        file._notice(
            "other env_kwargs",
            f"It was trained with the env_kwargs {other}, which the task does not give. Pass them to GymTask.",
        )
    ids = _ids_of_task(file)
    if config.env_id is not None and ids and _family(config.env_id) not in map(_family, ids):
        file._notice(
            "other environment",
            f"It was trained on {config.env_id}, but the task is {ids[0]}. Unless you mean to test how it transfers, "
            "choose the checkpoint that was trained on this task.",
        )


def missing_wrappers_warning(config: ZooConfig, file: CheckpointFile) -> str:
    """Return a sentence on the wrappers that training had and the task lacks. It is empty if there are none."""
    present = {*wrapper_names(file._simulation), *PASSIVE_WRAPPERS}
    missing = [wrapper.name for wrapper in config.wrappers if wrapper.name not in present]
    if not missing:
        return ""
    return (
        f"It was trained with the wrapper {choices(missing)}, which the task lacks. "
        "Give GymTask a function that wraps the environment in the same way."
    )


def _other_settings(config: ZooConfig, file: CheckpointFile) -> list[str]:
    """Compare each wrapper's keywords with the attributes in which wrappers keep them."""
    parameters = file._simulation.parts.parameters
    present = wrapper_names(file._simulation)
    differences = []
    for wrapper in config.wrappers:
        for key, trained in wrapper.keywords.items():
            if (wrapper.name, key) == ("TimeLimit", "max_episode_steps"):
                found = parameters.get("max_steps")
            elif wrapper.name in present:
                found = parameters.get(f"_{key}", parameters.get(key))
            else:
                continue
            if _differs(trained, found):
                differences.append(f"{wrapper.name}'s {key}={trained!r}, but the task has {found!r}")
    return differences


def _differs(trained: Any, found: Any) -> bool:
    if isinstance(trained, int | float) and isinstance(found, int | float | np.number):
        return not np.isclose(trained, found)
    return isinstance(trained, str) and isinstance(found, str) and trained != found


def _ids_of_task(file: CheckpointFile) -> list[str]:
    """Return the task's id, or those under which its class is registered."""
    import gymnasium

    env = getattr(file.task, "_env", None)
    if isinstance(env, str):
        return [env]
    classes = [thing for thing in file._simulation.parts.code if isinstance(thing, type)]
    names = {f"{cls.__module__}:{cls.__name__}" for cls in classes}
    return [spec.id for spec in gymnasium.registry.values() if spec.entry_point in (*names, *classes)]


def _family(env_id: str) -> str:
    """Drop an id's module and version. RL Zoo writes the slash of a namespace as a hyphen in folder names."""
    return re.sub(r"-v\d+$", "", env_id.rpartition(":")[2]).replace("/", "-")
