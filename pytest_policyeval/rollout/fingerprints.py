"""Hashes an evaluation's task and rules, so that a later run can tell whether it is paired with this one."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass
from typing import Any

from pytest_policyeval.arrays.seeding import seeded_globals
from pytest_policyeval.tasks.fingerprint.parts import UNSEEN, Fingerprint
from pytest_policyeval.tasks.fingerprint.thorough import ThoroughReader
from pytest_policyeval.tasks.objects.graph import slot_values
from pytest_policyeval.tasks.protocol import Simulation, Task, TaskDefinition

from .job import Job

# These change no episode, or have a hash of their own.
_LEFT_OUT = ("name", "labels", "model", "starts", "lifecycle")


def fingerprints_of(job: Job, simulation: Simulation) -> dict[str, Fingerprint]:
    """Return those of the "task" and the "rules". One that cannot be made is left out, and a comparison says so."""
    found = {}
    # This reads the user's objects, which may raise anything, and imports modules, which may draw random numbers.
    with suppress(Exception), seeded_globals(0):
        found["task"] = _of_task(job, simulation.parts)
    with suppress(Exception), seeded_globals(0):
        rules = job.rule_values or {rule.name: rule.function for rule in job.rules}
        found["rules"] = _fingerprint([each for each in rules.values() if inspect.isfunction(each)], rules)
    return found


def _of_task(job: Job, parts: TaskDefinition) -> Fingerprint:
    def of(each: TaskDefinition) -> Fingerprint:
        return _fingerprint(each.code, {**_declared(job.task), **each.configuration, **each.parameters})

    first = of(parts)
    if job.plan.stored_baseline is None or parts.build_again is None:
        return first
    # An attribute that differs between two new environments, such as a random goal, is no setting.
    varying = []
    with suppress(Exception):
        second = of(parts.build_again())["parameters"]
        varying = [name for name, text in first["parameters"].items() if second.get(name) != text]
    return {**first, UNSEEN: {**first[UNSEEN], **{name: f"{name}, which differs each time" for name in varying}}}


def _fingerprint(code: Sequence[Any], values: Mapping[str, Any]) -> Fingerprint:
    reader = ThoroughReader()
    for each in code:
        reader.read(each)
    for name, value in values.items():
        reader.keep(name, value)
    reader.finish()
    return {"code": reader.code, "parameters": reader.constants, UNSEEN: {each: each for each in sorted(reader.unseen)}}


def _declared(task: Task) -> dict[str, Any]:
    """Return what a task was declared with. A stamp leaves out some of it, such as the signals that rules read."""
    values: dict[str, Any] = {}
    for name, value in (vars(task) | slot_values(task)).items():
        if name.startswith("_") and is_dataclass(value):
            values |= {each.name: getattr(value, each.name) for each in fields(value)}
        else:
            values[name] = value
    return {name: value for name, value in values.items() if name not in _LEFT_OUT and _is_set(value)}


def _is_set(value: object) -> bool:
    """Say whether an option was given. One that a later release adds must not look like a change."""
    return not (value is None or value is False or (isinstance(value, Mapping) and not value))
