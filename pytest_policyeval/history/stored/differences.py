"""Finds in what two runs of an evaluation differ, besides their policies."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from pytest_policyeval.base.libraries import SIMULATORS, WARP_LIBRARIES
from pytest_policyeval.tasks.fingerprint.parts import UNSEEN, Fingerprint, differences

# The keys of `tested` that must be equal, with what a message calls each.
_SETTINGS = {
    "source": "the task",
    "engine": "the engine",
    "dt": "the length of a step",
    "max_steps": "the most steps",
    "model_sha256": "the model's hash",
    "bank": "the bank of starts",
    "batch": "the batch's width",
    "seed": "the seed",
    "seed_offset": "the offset of the seeds",
    "actions": "the action mode",
    "clip": "clip",
    "allow_infinite": "allow_infinite",
    "rules": "the list of rules",
}
# The first release had none of these features, so its reports mean this by leaving a key out.
_WHEN_MISSING: Mapping[str, Any] = {"bank": None, "seed_offset": 0, "clip": None, "allow_infinite": False}
_FINGERPRINTS = {"task": "the task's code and parameters", "rules": "the rules' code"}
_ADVERSARY_KEYS = ("sha256", "weights", "chunk", "load", "transforms_sha256")
_SHOWN_CHARACTERS = 60


class Tested(NamedTuple):
    """What a run tested in one evaluation, as report.json has it."""

    settings: Mapping[str, Any]
    conditions: Mapping[str, Any]
    versions: Mapping[str, str]


class Differences(NamedTuple):
    """The differences between two runs are phrases for a message."""

    found: list[str]
    # What one of the two runs did not record.
    unchecked: list[str]


def differences_between(stored: Tested, now: Tested) -> Differences:
    """Compare a stored run with another."""
    # A tuple must equal the list that it is stored as.
    now = Tested(*json.loads(json.dumps(now)))
    result = Differences([], [])
    for key, name in _SETTINGS.items():
        old, new = (each.settings.get(key, _WHEN_MISSING.get(key)) for each in (stored, now))
        if old != new:
            result.found.append(_changed(name, old, new))
    result.found.extend(_of_conditions(stored.conditions, now.conditions))
    _compare_adversaries(stored.settings.get("adversary"), now.settings.get("adversary"), result)
    _compare_simulators(stored, now, result)
    for key, name in _FINGERPRINTS.items():
        old, new = (each.settings.get("fingerprints", {}).get(key) for each in (stored, now))
        if old is None or new is None:
            result.unchecked.append(name)
        else:
            _compare_fingerprints(key, old, new, result)
    return result


def _compare_fingerprints(key: str, old: Fingerprint, new: Fingerprint, result: Differences) -> None:
    unseen = {**old[UNSEEN], **new[UNSEEN]}

    def seen(fingerprint: Fingerprint) -> Fingerprint:
        parameters = {name: text for name, text in fingerprint["parameters"].items() if name not in unseen}
        return {"code": fingerprint["code"], "parameters": parameters}

    for phrase in differences(seen(old), seen(new)):
        result.found.append(f"the {key} changed in {phrase.removeprefix('its ')}")
    result.unchecked.extend(f"in the {key}, {phrase}" for phrase in unseen.values())


def _of_conditions(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    for name in {**old, **new}:
        if name not in old or name not in new:
            yield f"the condition {name} is {'new' if name in new else 'gone'}"
            continue
        for key in {**old[name], **new[name]}:
            if old[name].get(key) != new[name].get(key):
                yield _changed(f"the condition {name}'s {key}", old[name].get(key), new[name].get(key))


def _compare_adversaries(old: Mapping[str, Any] | None, new: Mapping[str, Any] | None, result: Differences) -> None:
    if old is None and new is None:
        return
    references = [each and each["reference"] for each in (old, new)]
    if old is None or new is None or (not old["sha256"] and old["reference"] != new["reference"]):
        result.found.append(_changed("the adversary", *references))
    elif _identity(old) != _identity(new):
        result.found.append(f"the adversary {new['reference']} is another checkpoint, or has other options")
    elif not old["sha256"] and old["format"] != "built in":
        result.unchecked.append(f"the adversary {new['reference']}, which has no file to hash")


def _identity(checkpoint: Mapping[str, Any]) -> list[Any]:
    return [*map(checkpoint.get, _ADVERSARY_KEYS), sorted(checkpoint["files"].values())]


def _possible_simulators(engine: str) -> tuple[str, ...]:
    """Return the libraries that may simulate a task with this engine."""
    if engine.startswith("mujoco"):
        if "warp" in engine.lower():
            return ("mujoco", *WARP_LIBRARIES)
        return ("mujoco",)
    if "vector" in engine:
        return SIMULATORS
    return tuple(name for name in SIMULATORS if name not in WARP_LIBRARIES)


def _compare_simulators(stored: Tested, now: Tested, result: Differences) -> None:
    for name in _possible_simulators(now.settings["engine"]):
        old, new = stored.versions.get(name), now.versions.get(name)
        # A library that one of the runs lacked cannot have been the simulator of both.
        if old and new and old != new:
            result.found.append(f"{name} was {old}, and is {new}")


def _changed(name: str, old: object, new: object) -> str:
    return f"{name} was {_shown(old)}, and is {_shown(new)}"


def _shown(value: object) -> str:
    if value is None:
        return "not set"
    return f"{value!s:.{_SHOWN_CHARACTERS}}"
