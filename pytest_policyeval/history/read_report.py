"""Reading a report.json back: a record for each side of each evaluation."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.reports.folder import REPORT
from pytest_policyeval.schema.plan import BASELINE, POLICY, CheckpointPlan, evaluation_name

_READABLE_VERSION = 1
_DEFINING = ("source", "dt", "max_steps", "model_sha256", "rules", "clip")
_NUMBER = (int, float)


class Identity(NamedTuple):
    """What tells checkpoints apart."""

    sha256: str | None
    weights: str
    chunk: int | None
    load: str | None
    # The SHA-256 of each companion file, whatever it is called.
    files: tuple[str, ...]
    # Only where there is nothing to hash: a built-in policy, a server or a Python object.
    reference: str | None


@dataclass(frozen=True)
class StatedMean:
    mean: float
    n: int
    better: str | None


@dataclass(frozen=True, eq=False)
class Side:
    folder: Path
    run_id: str
    evaluation: str
    role: str
    task: str
    split: str | None
    labels: Mapping[str, str]
    seed: int
    # Where its own seeds start. 0 for shared seeds.
    seed_offset: int
    actions: str
    # Differs between two evaluations whose task or rules are known to differ.
    definition: str
    notices: tuple[str, ...]
    checkpoint: Identity
    checkpoint_name: str
    format: str
    episodes: int
    stopped_early: bool
    # None where the evaluation has no rule.
    succeeded: int | None
    failed: frozenset[int]
    problems: int
    distinct_episodes: int
    # Name -> (held, made).
    checks: Mapping[str, tuple[int, int]]
    metrics: Mapping[str, StatedMean]
    # Totals over the side's episodes; None where unknown.
    dollars: float | None
    wall_s: float | None


def read_sides(folder: Path) -> list[Side]:
    path = folder / REPORT
    try:
        report = json.loads(path.read_bytes())
        if (version := _get(report, "schema_version", int)) != _READABLE_VERSION:
            raise PolicyEvalError(
                f"{path} has schema_version {version}, and this release reads {_READABLE_VERSION}. "
                "Upgrade pytest-policyeval."
            )
        return list(_sides(folder, report))
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise PolicyEvalError(
            f"{path} is damaged, or is not policyeval's: {error}. Restore it, or run the evaluation again."
        ) from None


def _sides(folder: Path, report: Any) -> Iterator[Side]:
    evaluations = _get(report, "evaluations", list)
    if len({_get(each, "name", str) for each in evaluations}) < len(evaluations):
        raise ValueError("two evaluations have one name")
    tasks = Counter((_task(each), _get(each, "split", str, None)) for each in evaluations)
    for each in evaluations:
        tested, labels = _get(each, "tested", dict), _get(each, "labels", dict, None) or {}
        task, split = _task(each), each.get("split")
        if tasks[task, split] > 1:
            # Two markers may give one name to different tasks, or judge one task by different rules.
            task = each["name"].removesuffix(evaluation_name("", split))
        for role, result in ((POLICY, _get(each, "result", dict)), (BASELINE, _get(each, "baseline", dict, None))):
            if result is None:
                continue
            checkpoint, cost = _get(result, "checkpoint", dict), _get(result, "cost", dict, None) or {}
            plan = CheckpointPlan(
                _get(checkpoint, "reference", str),
                _get(checkpoint, "weights", str),
                _get(checkpoint, "sha256", str, None),
                _get(checkpoint, "chunk", int, None),
                _get(checkpoint, "load", str, None),
            )
            if role == BASELINE and plan.sha256 is None and plan.reference == each["result"]["checkpoint"]["reference"]:
                # Two objects of one class have one name, and nothing to hash.
                plan = replace(plan, reference=f"{plan.reference} (baseline)")
            files = tuple(sorted(map(str, _get(checkpoint, "files", dict).values())))
            yield Side(
                folder=folder,
                run_id=_get(report, "run_id", str),
                evaluation=each["name"],
                role=role,
                task=task,
                split=split,
                labels={name: _get(labels, name, str) for name in labels},
                seed=_get(tested, "seed", int),
                seed_offset=_get(tested, "seed_offset", int, None) or 0,
                actions=_get(tested, "actions", str),
                definition=repr(
                    [
                        *map(tested.get, _DEFINING),
                        bool(tested.get("allow_infinite")),
                        _get(tested.get("adversary") or {}, "sha256", str, None),
                    ]
                ),
                notices=tuple(_get(notice, "kind", str) for notice in _get(each, "notices", list)),
                checkpoint=Identity(
                    plan.sha256, plan.weights, plan.chunk, plan.load, files, None if plan.sha256 else plan.reference
                ),
                checkpoint_name=plan.label,
                format=_get(checkpoint, "format", str),
                episodes=_get(result, "episodes", int),
                stopped_early=_get(each, "stopped_early", bool),
                succeeded=_get(result, "succeeded", int, None),
                failed=frozenset(
                    int(number)
                    for group in _get(result, "failure_groups", list)
                    for number in _get(group, "episodes", list)
                ),
                problems=_get(result, "problems", int),
                distinct_episodes=_get(result, "distinct_episodes", int),
                checks={
                    name: (_get(check, "count", int), _get(check, "n", int))
                    for name, check in _get(result, "checks", dict).items()
                },
                metrics={
                    name: StatedMean(
                        _get(mean, "mean", *_NUMBER), _get(mean, "n", int), _get(mean, "better", str, None)
                    )
                    for name, mean in _get(result, "metrics", dict).items()
                },
                dollars=_for_all(cost, "dollars", result),
                wall_s=_for_all(cost, "wall_s", result),
            )


def _task(evaluation: Any) -> str:
    """Against another adversary, the same starts are other episodes."""
    adversary = _get(_get(evaluation, "tested", dict), "adversary", dict, None)
    return str(_get(evaluation, "task", str)) + (f" vs {_get(adversary, 'reference', str)}" if adversary else "")


def _for_all(cost: Any, key: str, result: Any) -> float | None:
    """What every episode would have cost, going by those that did not come from the cache."""
    amount, cached, episodes = _amount(cost, key), _amount(cost, "cached_episodes"), _get(result, "episodes", int)
    if amount is None or not cached:
        return amount
    return amount * episodes / (episodes - cached) if cached < episodes else None


def _amount(cost: Any, key: str) -> float | None:
    value: float | None = _get(cost, key, *_NUMBER, None)
    if value is not None and value < 0:
        raise ValueError(f"{key} is {value}")
    return value


def _get(holder: Any, key: str, *kinds: type | None) -> Any:
    """The value of `key`. With None among the kinds, it may be null or missing."""
    if not isinstance(holder, dict):
        raise ValueError(f"{holder!r:.40} stands where an object with {key} should")
    value = holder.get(key)
    if value is None and None not in kinds:
        raise ValueError(f"{key} is missing")
    if value is not None and (type(value) not in kinds or (type(value) in _NUMBER and not math.isfinite(value))):
        raise ValueError(f"{key} is {value!r:.40}")
    return value
