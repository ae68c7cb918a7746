"""This module reads a report.json back, as one record for each side of each evaluation."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.reports.write import REPORT
from pytest_policyeval.schema.plan import BASELINE, POLICY, CheckpointPlan, evaluation_name

from .report_format import (
    StatedCheck,
    StatedCost,
    StatedEvaluation,
    StatedMean,
    StatedReport,
    StatedResult,
    StatedVersion,
)

_READABLE_VERSION = 1


class CheckpointId(NamedTuple):
    """A checkpoint's id tells it from other checkpoints, whatever its files are called."""

    sha256: str | None
    weights: str
    chunk: int | None
    load: str | None
    # The hash of the observe and act functions, and that of a server's metadata.
    transforms_sha256: str | None
    metadata_sha256: str | None
    # The SHA-256 of each companion file.
    files: tuple[str, ...]
    # This is set only where there is nothing to hash: a built-in policy, a server or an object.
    reference: str | None


class Commit(NamedTuple):
    """A commit is the code that a run was made from."""

    sha: str
    # Whether tracked files differed from it, or None if git could not tell.
    dirty: bool | None


@dataclass(frozen=True)
class SavedRun:
    """A saved run is what report.json states about the whole run. Its tags and commit describe its policy."""

    # This is when it started, in UTC. The first release did not store that.
    time: datetime | None
    commit: Commit | None
    tags: Mapping[str, str]
    versions: Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Side:
    """A side is what report.json states about the policy or the baseline in one evaluation."""

    folder: Path
    run_id: str
    run: SavedRun
    evaluation: str
    role: str
    task: str
    split: str | None
    labels: Mapping[str, str]
    seed: int
    # This is where its own seeds start, or 0 for shared seeds.
    seed_offset: int
    actions: str
    # This differs between two evaluations whose task or rules are known to differ.
    definition: str
    # These are the hashes of the task's and the rules' code, as JSON. The first release did not store them.
    fingerprints: str | None
    # These are as report.json has them.
    tested: Mapping[str, Any]
    conditions: Mapping[str, Any]
    notice_kinds: tuple[str, ...]
    checkpoint: CheckpointId
    checkpoint_name: str
    format: str
    episodes: int
    stopped_early: bool
    # This is None where the evaluation has no rule.
    succeeded: int | None
    failed: frozenset[int]
    problems: int
    distinct_episodes: int
    checks: Mapping[str, StatedCheck]
    metrics: Mapping[str, StatedMean]
    # These are totals over the side's episodes, or None where they are unknown.
    dollars: float | None
    wall_s: float | None

    def verdict(self, episode: int) -> bool | None:
        """Return whether the episode succeeded, or None if the evaluation has no rule."""
        if self.succeeded is None:
            return None
        return episode not in self.failed


class ParsedReport(NamedTuple):
    """A parsed report holds the JSON of a report.json, and every side that it states."""

    content: Mapping[str, Any]
    sides: list[Side]


def read_report(folder: Path) -> ParsedReport:
    """Read a results folder's report.json.

    Raises:
        PolicyEvalError: The file is damaged, or is from a later release.
    """
    path = folder / REPORT
    try:
        # msgspec's own parser refuses a byte-order mark, and the lone surrogates that stand for a
        # file name that is not valid Unicode.
        content = json.loads(path.read_bytes())
        version = msgspec.convert(content, StatedVersion).schema_version
        if version != _READABLE_VERSION:
            raise PolicyEvalError(
                f"{path} has schema_version {version}, and this release reads {_READABLE_VERSION}. "
                "Upgrade pytest-policyeval."
            )
        report = msgspec.convert(content, StatedReport)
        settings = [evaluation["tested"] for evaluation in content["evaluations"]]
        return ParsedReport(content, list(_sides(folder, report, settings)))
    except (msgspec.ValidationError, ValueError, OverflowError, RecursionError) as error:
        raise PolicyEvalError(
            f"{path} is damaged, or is not policyeval's: {error}. Restore it, or run the evaluation again."
        ) from None


def _sides(folder: Path, report: StatedReport, settings: Sequence[Mapping[str, Any]]) -> Iterator[Side]:
    evaluations = report.evaluations
    if len({evaluation.name for evaluation in evaluations}) < len(evaluations):
        raise ValueError("two evaluations have one name")
    uses = Counter((_task_name(evaluation), evaluation.split) for evaluation in evaluations)
    for evaluation, tested in zip(evaluations, settings, strict=True):
        task = _task_name(evaluation)
        if uses[task, evaluation.split] > 1:
            # Two markers may give one name to different tasks, or judge one task by different rules.
            task = evaluation.name.removesuffix(evaluation_name("", evaluation.split))
        yield _side(folder, report, evaluation, tested, task, POLICY, evaluation.result)
        if evaluation.baseline is not None:
            yield _side(folder, report, evaluation, tested, task, BASELINE, evaluation.baseline)


def _run(report: StatedReport) -> SavedRun:
    commit = None
    if report.git.commit:
        commit = Commit(report.git.commit, report.git.dirty)
    time = None
    if report.time:
        time = report.time.astimezone(UTC)
    return SavedRun(time, commit, report.tags, report.versions)


def _side(
    folder: Path,
    report: StatedReport,
    evaluation: StatedEvaluation,
    tested: Mapping[str, Any],
    task: str,
    role: str,
    result: StatedResult,
) -> Side:
    checkpoint = result.checkpoint
    reference = checkpoint.reference
    same_name = reference == evaluation.result.checkpoint.reference
    if role == BASELINE and same_name and checkpoint.sha256 is None:
        # Two objects of one class have one name, and nothing to hash.
        reference += " (baseline)"
    plan = CheckpointPlan(
        reference,
        weights=checkpoint.weights,
        chunk=checkpoint.chunk,
        load=checkpoint.load,
        observe=checkpoint.observe,
        act=checkpoint.act,
    )
    cost = result.cost or StatedCost()
    return Side(
        folder=folder,
        run_id=report.run_id,
        run=_run(report),
        evaluation=evaluation.name,
        role=role,
        task=task,
        split=evaluation.split,
        labels=evaluation.labels or {},
        seed=evaluation.tested.seed,
        seed_offset=evaluation.tested.seed_offset or 0,
        actions=evaluation.tested.actions,
        definition=_definition(evaluation),
        fingerprints=_fingerprints(evaluation),
        tested=tested,
        conditions=evaluation.conditions or {},
        notice_kinds=tuple(notice.kind for notice in evaluation.notices),
        checkpoint=CheckpointId(
            sha256=checkpoint.sha256,
            weights=checkpoint.weights,
            chunk=checkpoint.chunk,
            load=checkpoint.load,
            transforms_sha256=checkpoint.transforms_sha256,
            metadata_sha256=checkpoint.server.metadata_sha256 if checkpoint.server else None,
            files=tuple(sorted(checkpoint.files.values())),
            reference=None if checkpoint.sha256 else reference,
        ),
        checkpoint_name=plan.label,
        format=checkpoint.format,
        episodes=result.episodes,
        stopped_early=evaluation.stopped_early,
        succeeded=result.succeeded,
        failed=frozenset(number for group in result.failure_groups for number in group.episodes),
        problems=result.problems,
        distinct_episodes=result.distinct_episodes,
        checks=result.checks,
        metrics=result.metrics,
        dollars=_cost_without_cache(cost.dollars, cost.cached_episodes, result.episodes),
        wall_s=_cost_without_cache(cost.wall_s, cost.cached_episodes, result.episodes),
    )


def _task_name(evaluation: StatedEvaluation) -> str:
    """Return the task's name with its adversary's, which makes the same starts other episodes."""
    adversary = evaluation.tested.adversary
    if adversary is None:
        return evaluation.task
    return f"{evaluation.task} vs {adversary.reference}"


def _definition(evaluation: StatedEvaluation) -> str:
    tested = evaluation.tested
    settings = [tested.source, tested.dt, tested.max_steps, tested.model_sha256, tested.rules, tested.clip]
    settings.append(bool(tested.allow_infinite))
    settings.append(tested.adversary and tested.adversary.sha256)
    settings.append(tested.adversary and tested.adversary.transforms_sha256)
    return repr(settings) + json.dumps(evaluation.conditions or {}, sort_keys=True)


def _fingerprints(evaluation: StatedEvaluation) -> str | None:
    if not evaluation.tested.fingerprints:
        return None
    return json.dumps(evaluation.tested.fingerprints, sort_keys=True)


def _cost_without_cache(amount: float | None, cached: float | None, episodes: int) -> float | None:
    """Estimate the cost of all episodes from those that did not come from the cache."""
    if amount is None or not cached:
        return amount
    if cached >= episodes:
        return None
    return amount * episodes / (episodes - cached)
