"""Hashes a task's code, parameters and model, for comparison with another day or machine."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pytest_policyeval.tasks.mujoco_common.model_fields import authored_fields
from pytest_policyeval.tasks.protocol import TaskDefinition

from .code import CodeReader, short_hash

#: Maps "code", "parameters" and "model" to a hash or a short text for each name in that part.
Fingerprint = Mapping[str, Mapping[str, str]]
#: A further part in report.json. It maps what could not be hashed to a phrase that says so.
UNSEEN = "unseen"

_MOST_NAMES_SHOWN = 5


def fingerprint(definition: TaskDefinition) -> Fingerprint:
    """Return the fingerprint of a task."""
    reader = CodeReader()
    for code in definition.code:
        reader.read(code)
    parameters = {name: reader.describe(value) for name, value in definition.parameters.items()}
    model = {}
    if definition.model is not None:
        model = _model_hashes(definition.model)
    return {"code": reader.code, "parameters": reader.constants | parameters, "model": model}


def differences(then: Fingerprint, now: Fingerprint) -> list[str]:
    """Return a phrase for each part that changed, such as "its model (body_mass)"."""
    phrases = []
    for part, new in now.items():
        old = then[part]
        names = [name for name in {**old, **new} if old.get(name) != new.get(name)]
        if part == "model":
            # A field that only one MuJoCo version has is no change to the model.
            names = [name for name in names if name in old and name in new]
        elif part == "parameters":
            names = [_describe_change(name, old, new) for name in names]
        if names:
            phrases.append(f"its {part} ({_short_list(names)})")
    return phrases


def _short_list(names: list[str]) -> str:
    text = ", ".join(names[:_MOST_NAMES_SHOWN])
    if len(names) > _MOST_NAMES_SHOWN:
        text += f" and {len(names) - _MOST_NAMES_SHOWN} more"
    return text


def _describe_change(name: str, then: Mapping[str, str], now: Mapping[str, str]) -> str:
    old = then.get(name, "unset")
    new = now.get(name, "unset")
    # A long value is stored as a hash, which would tell the reader nothing.
    if old.startswith("#") or new.startswith("#"):
        return name
    return f"{name} from {old} to {new}"


def _model_hashes(model: Any) -> dict[str, str]:
    hashes = {}
    for name, values in authored_fields(model).items():
        # Compilers differ in the last bits. Adding 0 turns -0 into 0.
        rounded = np.round(np.asarray(values, np.float64), 9).astype("<f4") + np.float32(0)
        hashes[name] = short_hash(rounded.tobytes())
    return hashes
