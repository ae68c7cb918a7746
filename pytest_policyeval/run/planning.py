"""From a run's options to an evaluation's plan and its job. pytest and `evaluate()` both come through here."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.reports.write import EPISODES, REPORT, REPORTS
from pytest_policyeval.schema.conditions.base import Condition
from pytest_policyeval.schema.conditions.declared import fixed_values
from pytest_policyeval.schema.conditions.sweep import AskedSweep
from pytest_policyeval.schema.plan import ADVERSARY, BASELINE, SHARED, CheckpointPlan, EvaluationPlan
from pytest_policyeval.schema.recordings import RECORDINGS

if TYPE_CHECKING:
    from pytest_policyeval.cache.keys import Caching
    from pytest_policyeval.policies.references.resolve import Source
    from pytest_policyeval.rollout.job import Job
    from pytest_policyeval.rollout.rules import Rule
    from pytest_policyeval.tasks.protocol import Task

# All that a run writes at the top of its results folder.
_RESULT_NAMES = {RECORDINGS, "traces", *(report.file_name for report in REPORTS)}


class WouldOverwrite(PolicyEvalError):
    """The results folder holds a run that must stay as it is."""


@dataclass(frozen=True)
class EpisodeOptions:
    """The checked options that decide which episodes run, and how."""

    episodes: int
    batch: int
    seed: int
    actions: str
    engine: str
    early_stop: bool
    spot_check: bool
    hardware: bool = False
    seeds: str = SHARED
    clip: bool | None = None
    allow_infinite: bool = False
    warp_deterministic: str = "auto"


@dataclass(frozen=True)
class JobOptions:
    """The checked options that decide how one process loads and runs an evaluation."""

    device: str | None
    trust: bool
    # Seconds.
    timeout: float | None
    threads: int
    verify: bool
    # The marker's load function.
    load: Callable[..., Any] | None = None
    loader_plugins: tuple[Callable[..., Any], ...] = ()
    # Whether a report may be written.
    reported: bool = True


def plan_evaluation(
    name: str,
    task: str,
    split: str | None,
    rules: Sequence[str],
    sources: Mapping[str, Source],
    options: EpisodeOptions,
    levels: tuple[float, float],
) -> EvaluationPlan:
    """Return an evaluation's plan. `levels` are those at which it, and its suite, are tested for `worse`."""
    checkpoints = {role: source.plan for role, source in sources.items()}
    adversary = checkpoints.pop(ADVERSARY, None)
    return EvaluationPlan(
        name=name,
        task=task,
        split=split,
        rules=tuple(rules),
        checkpoints=checkpoints,
        adversary=adversary,
        episodes=options.episodes,
        batch=options.batch,
        seed=options.seed,
        actions=options.actions,
        engine=options.engine,
        warp_deterministic=options.warp_deterministic,
        early_stop=options.early_stop,
        spot_check=options.spot_check,
        hardware=options.hardware,
        seeding=options.seeds,
        clip=options.clip,
        allow_infinite=options.allow_infinite,
        level=levels[0],
        suite_level=levels[1],
    )


def stored_report(given: object, base: Path, task: str) -> Path | None:
    """Return the report.json that a baseline names, or None if it is a policy. A relative path starts from `base`.

    Raises:
        PolicyEvalError: It names a results folder, which no loader could read as a policy.
    """
    if not isinstance(given, str | os.PathLike):
        return None
    named = Path(os.fspath(given).replace("{task}", task))
    path = base / os.path.expanduser(named)
    if named.name == REPORT:
        return path
    if _holds_only_results(path):
        raise PolicyEvalError(
            f"the baseline {named} is a results folder, with no checkpoint in it. To compare with that stored run, "
            f"write {named / REPORT}."
        )
    return None


def _holds_only_results(folder: Path) -> bool:
    """Say whether a folder holds a run's results and nothing else. Any other file might be a checkpoint."""
    try:
        names = {name for name in os.listdir(folder) if not name.startswith(".")}
    except (OSError, ValueError):
        return False
    return {REPORT, EPISODES} <= names <= _RESULT_NAMES


def with_stored_baseline(plan: EvaluationPlan, given: object, report: Path) -> EvaluationPlan:
    """Return the plan with the policy of a stored run as its baseline. `given` is how the user named the report."""
    baseline = CheckpointPlan(str(given).replace("{task}", plan.task))
    return replace(plan, checkpoints={**plan.checkpoints, BASELINE: baseline}, stored_baseline=str(report))


def refuse_overwriting(report: Path | None, results: Path, option: str) -> None:
    """Raise if a run would replace a stored run that it reads. `option` is what names the results folder."""
    if report is None:
        return
    # The folder may be named through a link, and the file may be one.
    if os.path.realpath(results) in (os.path.realpath(report.parent), os.path.dirname(os.path.realpath(report))):
        raise WouldOverwrite(
            f"{report} is in the results folder, so this run would replace what it reads. Nothing there was "
            f"changed. Copy that folder elsewhere, or choose another {option}."
        )


def with_conditions(
    plan: EvaluationPlan, conditions: Mapping[str, Condition], asked: Mapping[str, object], source: str
) -> EvaluationPlan:
    """Return the plan with its task's conditions, and those of the values that `source` asked for that are theirs."""
    return replace(plan, conditions=conditions, fixed=fixed_values(asked, conditions, source))


def with_sweeps(plan: EvaluationPlan, asked: Sequence[AskedSweep], source: str) -> EvaluationPlan:
    """Return the plan with those of the sweeps that `source` asked for whose conditions it has."""
    sweeps = [each.plan(plan.conditions, plan.episodes, source) for each in asked if each.name in plan.conditions]
    return replace(plan, sweeps=tuple(sweeps))


def make_job(
    plan: EvaluationPlan,
    task: Task,
    sources: Mapping[str, Source],
    rules: Sequence[Rule],
    options: JobOptions,
    caching: Caching | None,
) -> Job:
    """Return the job of a plan and its live objects."""
    from pytest_policyeval.cache.batch_cache import BatchCache
    from pytest_policyeval.policies.formats.checkpoint_file import LoadSettings
    from pytest_policyeval.rollout.job import Job

    simulated = {role: each for role, each in plan.checkpoints.items() if not plan.is_stored(role)}
    plan = replace(plan, checkpoints=simulated)
    # Loaders and per-episode policies see the name that the plan gives the task.
    original = None
    if task.name != plan.task:
        original = task
        task = copy.copy(original)
        task.name = plan.task
    cache = None
    # Verifying runs the user's code first, and the cache would miss a file that it read then and remembered.
    if caching is not None and not options.verify:
        cache = partial(BatchCache, caching=caching)
    settings = LoadSettings(
        device=options.device,
        trust=options.trust,
        sampled=plan.actions == "sampled",
        timeout=options.timeout,
        plugins=options.loader_plugins,
    )
    job = Job(plan, task, sources, rules, settings, options.threads, options.load, cache, original_task=original)
    return replace(job, fingerprinted=options.reported or plan.stored_baseline is not None)


def refuse_early_leaderboard(early_stop: bool, has_leaderboard: bool) -> None:
    if early_stop and has_leaderboard:
        raise PolicyEvalError(
            "a run that stops early ends on a lucky or unlucky streak, so its rate is no score for a leaderboard. "
            "Leave out --policy-early-stop or --policy-leaderboard (early_stop or leaderboard in evaluate())."
        )
