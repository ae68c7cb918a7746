"""A marker's adversaries, from the flags, the marker or the ini setting."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.plugin.options import Settings
from pytest_policyeval.policies.references.checkpoint import Checkpoint


class Adversary(NamedTuple):
    # A reference, a Checkpoint, a policy, or a dict of these by task name.
    value: Any
    # What a relative reference starts from.
    base: Path


def read_adversaries(marked: Any, folder: Path, settings: Settings) -> dict[str | None, Adversary | None]:
    """Return the adversaries by what each adds to its evaluations' names. One, or none, adds nothing."""
    values, base = _given(marked, folder, settings)
    if not values or (len(values) > 1 and any(value is None for value in values)):
        raise PolicyEvalError(f'adversary must list policies, not {values!r}. For no disturbance, list "noop".')
    if values[0] is None:
        return {None: None}
    if len(values) == 1:
        return {None: Adversary(values[0], base)}
    for text, count in Counter(value for value in values if isinstance(value, str)).items():
        if count > 1:
            raise PolicyEvalError(f"the adversary {text} is given twice. Give each once.")
    return {name: Adversary(value, base) for name, value in zip(_distinct_names(values), values, strict=True)}


def _distinct_names(values: Sequence[Any]) -> list[str]:
    """Name each adversary. One whose name another has too gets its place in the list as a suffix."""
    names = [_short_name(value) for value in values]
    uses = Counter(names)
    numbered = [f"{name}-{place}" for place, name in enumerate(names, start=1)]
    distinct = [name if uses[name] == 1 else with_place for name, with_place in zip(names, numbered, strict=True)]
    if len(set(distinct)) < len(distinct):
        # A suffix gave a name that another adversary has of its own.
        return numbered
    return distinct


def _given(marked: Any, folder: Path, settings: Settings) -> tuple[Sequence[Any], Path]:
    """Return the list that counts, and the folder that its paths start from."""
    if "adversary" in settings.flags:
        return settings.flags["adversary"], settings.flag_base
    if isinstance(marked, list | tuple):
        return marked, folder
    if marked is None and "adversary" in settings.ini:
        return settings.ini["adversary"], settings.ini_base
    return [marked], folder


def _short_name(value: Any) -> str:
    if isinstance(value, Checkpoint):
        value = value.reference
    if isinstance(value, Mapping):
        return "adversary"
    if not isinstance(value, str | os.PathLike):
        return str(getattr(value, "__name__", type(value).__name__))
    without_options = os.fspath(value).partition(",")[0]
    last_part = without_options.rpartition(":")[2]
    return Path(last_part).stem.replace("{task}", "") or "adversary"
