"""Finding the code that a LeRobot checkpoint asks for, other than LeRobot's own."""

from collections.abc import Iterator
from importlib import import_module
from typing import Any

from .folder import SavedPolicy

# Either setting makes transformers run Python from a model repository.
# Older releases do so for an action tokenizer without being asked.
_REMOTE_CODE = ("trust_remote_code", "action_tokenizer_name")


def reason_to_need_trust(saved: SavedPolicy) -> str | None:
    """Return why loading the checkpoint needs the user's trust, or None if it does not."""
    steps = [*saved.preprocessor_steps, *saved.postprocessor_steps]
    for step in steps:
        if "registry_name" in step:
            continue
        name = str(step.get("class"))
        if not _is_own_step(name):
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
    """Yield every key and value in nested JSON."""
    if isinstance(value, dict):
        yield from value.items()
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _settings(item)
