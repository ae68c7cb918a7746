"""A marker's adversaries, from the flags, the marker or the ini setting."""

import os
from collections import Counter
from collections.abc import Mapping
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


def read_opponents(marked: Any, folder: Path, settings: Settings) -> dict[str | None, Adversary | None]:
    """By what each adds to its evaluations' names. A single one adds nothing, and so does having none."""
    candidates = (
        (settings.flags.get("adversary"), settings.flag_base),
        (marked if marked is None or isinstance(marked, list | tuple) else [marked], folder),
        (settings.ini.get("adversary"), settings.ini_base),
    )
    values, base = next(((values, base) for values, base in candidates if values is not None), ([None], folder))
    if not values or (len(values) > 1 and any(value is None for value in values)):
        raise PolicyEvalError(f'adversary must list policies, not {values!r}. For no disturbance, list "noop".')
    if len(values) == 1:
        return {None: None if values[0] is None else Adversary(values[0], base)}
    if twice := [text for text, count in Counter(v for v in values if isinstance(v, str)).items() if count > 1]:
        raise PolicyEvalError(f"the adversary {twice[0]} is given twice. Give each once.")
    names = list(map(_short_name, values))
    unique = [name if names.count(name) == 1 else f"{name}-{place}" for place, name in enumerate(names, 1)]
    return {name: Adversary(value, base) for name, value in zip(unique, values, strict=True)}


def _short_name(value: Any) -> str:
    value = value.reference if isinstance(value, Checkpoint) else value
    if isinstance(value, Mapping):
        return "adversary"
    if not isinstance(value, str | os.PathLike):
        return str(getattr(value, "__name__", type(value).__name__))
    return Path(os.fspath(value).partition(",")[0].rpartition(":")[2]).stem.replace("{task}", "") or "adversary"
