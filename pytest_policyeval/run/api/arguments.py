"""Checks `evaluate()`'s arguments, and brings each into one form."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pytest_policyeval.base.errors import PolicyEvalError, choices
from pytest_policyeval.base.validation import (
    MAX_BUDGET,
    MAX_EPISODES,
    MAX_RECORDED,
    MAX_THREADS,
    fraction,
    seconds,
    switch,
    whole_number,
)
from pytest_policyeval.gates.comparison.success import check_tolerance
from pytest_policyeval.rollout.episode import Episode
from pytest_policyeval.rollout.job import available_cores
from pytest_policyeval.rollout.rules import Rule
from pytest_policyeval.run.asked_gates import AskedGates, GateFunction, refuse_search_without_conditions
from pytest_policyeval.run.planning import EpisodeOptions, JobOptions
from pytest_policyeval.schema.cases.file import cases_path
from pytest_policyeval.schema.choices import AskedChoice
from pytest_policyeval.schema.conditions.base import Condition
from pytest_policyeval.schema.conditions.declared import refuse_unknown_names
from pytest_policyeval.schema.conditions.sweep import AskedSweep
from pytest_policyeval.schema.plan import ADVERSARY, BASELINE, POLICY
from pytest_policyeval.tasks.open import as_task
from pytest_policyeval.tasks.protocol import Task

RuleFunction = Callable[[Episode], object]
_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Request:
    """One call of `evaluate()`, checked."""

    tasks: Mapping[str, Task]
    splits: Sequence[str | None]
    is_suite: bool
    # By role, as the user gave them.
    players: Mapping[str, object]
    rules: Sequence[Rule]
    episode_options: EpisodeOptions
    job_options: JobOptions
    asked: AskedGates
    gates: Mapping[str, GateFunction]
    out: Path | None
    record: int | Sequence[int]
    # How many recordings get camera frames, or None for all.
    videos: int | None
    traces: bool
    cache: Path | None
    prices: Path | None
    leaderboard: Path | None
    tools: Sequence[object]
    # By task name.
    conditions: Mapping[str, Mapping[str, Condition]]
    fixed: Mapping[str, object]
    sweeps: Sequence[AskedSweep]
    cases: Path | None
    choosing: AskedChoice | None
    tags: Mapping[str, str]


def optional(check: Callable[[Any, str], _Value], value: object, name: str) -> _Value | None:
    if value is None:
        return None
    return check(value, name)


def timeout(value: object) -> float | None:
    return optional(seconds, value, "timeout")


def threads(value: object, ranks_on_this_machine: int) -> int:
    if value is None:
        value = max(1, available_cores() // ranks_on_this_machine)
    return whole_number(value, "threads", 1, MAX_THREADS)


def path(value: str | os.PathLike[str] | None) -> Path | None:
    if value is None:
        return None
    return Path(value).expanduser().absolute()


def refuse_without_out(out: object, **given: object) -> None:
    for name, value in given.items():
        if value and out is None:
            raise PolicyEvalError(f"{name} needs a results folder. Name one with out=.")


def tasks(value: object) -> dict[str, Task]:
    if not (isinstance(value, Mapping) and value):
        task = as_task(value)
        return {task.name: task}
    if not all(isinstance(name, str) and name for name in value):
        raise PolicyEvalError(f"a task's name must be text, not one of {choices(value)}.")
    return {name: as_task(task) for name, task in value.items()}


def splits(one: str | None, several: object) -> list[str | None]:
    if several is None:
        return [one]
    if one is not None:
        raise PolicyEvalError("split and splits say the same thing. Give one of them.")
    if not (isinstance(several, list | tuple) and several and all(isinstance(name, str) for name in several)):
        raise PolicyEvalError(f'splits must be a list of names, as in splits=["nominal"], not {several!r}.')
    return list(dict.fromkeys(several))


def fixed(given: object, conditions: Mapping[str, Mapping[str, Condition]]) -> Mapping[str, object]:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise PolicyEvalError(
            f'set must be a dict of condition name to value, as in set={{"push": 40}}, not {given!r}.'
        )
    refuse_unknown_names(given, conditions.values(), "set")
    return given


def players(policy: object, compare: object, adversary: object) -> dict[str, object]:
    if isinstance(adversary, list | tuple):
        raise PolicyEvalError("evaluate() takes one adversary, since they are never pooled. Call it once for each.")
    given = {POLICY: policy}
    for role, value in ((BASELINE, compare), (ADVERSARY, adversary)):
        if value is not None:
            given[role] = value
    return given


def player_for(value: object, role: str, task: str, task_names: Iterable[str]) -> object:
    """Return one task's policy, where a dict has one for each."""
    if callable(value) or not isinstance(value, Mapping):
        return value
    if set(value) != set(task_names):
        raise PolicyEvalError(f"the {role} is for {choices(value)}, but the tasks are {choices(task_names)}.")
    return value[task]


def recorded(record: object) -> int | Sequence[int]:
    if not isinstance(record, list | tuple | range):
        return whole_number(record, "record", 0, MAX_RECORDED)
    whole_number(len(record), "the number of episodes in record", 0, MAX_RECORDED)
    return [whole_number(number, "an episode in record", 0, MAX_EPISODES) for number in dict.fromkeys(record)]


def videos(video: object) -> int | None:
    if video == "all":
        return None
    return whole_number(video, 'video, unless it is "all",', 0, MAX_RECORDED)


def trusted(trust: object) -> bool:
    # Text from a variable or a settings file would count as true even where it says "false".
    if isinstance(trust, str):
        return switch(trust, "trust")
    return bool(trust)


def asked_gates(
    require_success: object, fail_if_worse: object, tolerance: object, verify: bool, search: int | None
) -> AskedGates:
    given: dict[str, object] = {"search": search}
    if require_success is not None:
        given["require_success"] = fraction(require_success, "require_success")
    if tolerance is not None:
        given["tolerance"] = fraction(tolerance, "tolerance")
    if switch(fail_if_worse, "fail_if_worse"):
        given["fail_if_worse"] = True
    if verify:
        given["verify"] = True
    return AskedGates.of(given, {})


def sweeps(given: object, conditions: Mapping[str, Mapping[str, Condition]]) -> list[AskedSweep]:
    if not isinstance(given, list | tuple):
        given = [given]
    asked = [AskedSweep.parse(text, "sweep") for text in given]
    refuse_unknown_names([each.name for each in asked], conditions.values(), "sweep")
    return asked


def search(budget: object, conditions: Mapping[str, Mapping[str, Condition]]) -> int | None:
    if budget is None:
        return None
    refuse_search_without_conditions(conditions.values(), "search")
    return whole_number(budget, "search", 1, MAX_BUDGET)


def cases_file(value: object) -> Path | None:
    if value is None:
        return None
    return cases_path(value, Path.cwd())


def choosing(policy: object, select: object, bisect: object, budget: object, tolerance: object) -> AskedChoice | None:
    if budget is not None:
        budget = whole_number(budget, "budget", 1, MAX_EPISODES)
    if bisect is not None and tolerance is not None:
        check_tolerance(tolerance, None)
    asked = AskedChoice.of(select, bisect, budget, optional(fraction, tolerance, "tolerance"))
    if asked is None and budget is not None:
        raise PolicyEvalError("budget limits select or bisect. Give one of them.")
    if asked is not None and policy is not None:
        raise PolicyEvalError(f"{asked.kind} chooses the policy, so give None in its place.")
    return asked


def named_rules(rules: Iterable[RuleFunction] | RuleFunction) -> list[Rule]:
    return [Rule(name, function) for name, function in _by_name(rules, "rule", "an episode").items()]


def named_gates(gates: Iterable[GateFunction] | GateFunction) -> dict[str, GateFunction]:
    return _by_name(gates, "gate", "the evaluation")


def _by_name(functions: Any, kind: str, argument: str) -> dict[str, Callable[[Any], object]]:
    """Name each function for itself, with a number where several have one name."""
    if callable(functions) or not isinstance(functions, Iterable):
        functions = [functions]
    counts: Counter[str] = Counter()
    named = {}
    for function in functions:
        if not callable(function):
            raise PolicyEvalError(f"a {kind} is a function of {argument}, not {function!r}.")
        unwrapped = getattr(function, "func", function)
        name = getattr(unwrapped, "__name__", kind).replace("<lambda>", kind)
        counts[name] += 1
        if counts[name] > 1:
            name = f"{name} {counts[name]}"
        named[name] = function
    return named
