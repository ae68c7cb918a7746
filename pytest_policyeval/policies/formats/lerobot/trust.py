"""Finding the code that a LeRobot checkpoint asks for, other than LeRobot's own."""

from collections.abc import Iterator
from importlib import import_module
from typing import Any

from .folder import Saved

# Either makes transformers run Python from a model repository. Older releases do so for an action tokenizer unasked.
_REMOTE_CODE = ("trust_remote_code", "action_tokenizer_name")


def foreign_code(saved: Saved) -> str | None:
    """Why loading needs the user's trust, if it does."""
    steps = [*saved.before, *saved.after]
    for step in steps:
        if "registry_name" not in step and not _is_own_step(name := str(step.get("class"))):
            return f"its processors name {name}, which is not a step of LeRobot's"
    for key, value in _settings([saved.config, steps]):
        if key in _REMOTE_CODE and value:
            return f"it sets {key}, which imports Python from a model repository"
    return None


def _is_own_step(name: str) -> bool:
    module, _, attribute = name.rpartition(".")
    if module.partition(".")[0] != "lerobot":
        return False
    # A module of LeRobot's also has, as attributes, whatever it imports from elsewhere.
    found = getattr(import_module(module), attribute, None)
    return isinstance(found, type) and issubclass(found, import_module("lerobot.processor").ProcessorStep)


def _settings(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        yield from value.items()
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _settings(item)
