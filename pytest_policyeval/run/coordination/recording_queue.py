"""The coordinator's side of recording: it hands out jobs, and keeps on disk what workers send back."""

from __future__ import annotations

import itertools
import re
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from pytest_policyeval.schema.batch import BatchSpec
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.schema.plan import POLICY, EvaluationPlan
from pytest_policyeval.schema.recordings import (
    ActionEffect,
    CaseRecording,
    Clip,
    MeasureActionEffect,
    NotRecorded,
    Recorded,
    RecordEpisodes,
    Recording,
    RecordingJob,
    RecordingResult,
    Traces,
    traces_folder,
)

if TYPE_CHECKING:
    from pytest_policyeval.results.summary import EvaluationSummary, RunSummary

# A worker holds one job's episodes in memory.
_EPISODES_IN_A_JOB = 10
_EPISODES_ON_THE_PAGE = 10
# Below this success rate, it is worth a few more episodes to see whether the actions do anything.
_MEASURE_EFFECT_BELOW = 0.8
_TRACE_PATH = re.compile(r"(?P<folder>traces/[^/]+)/\w+/episode-(?P<episode>\d+)/.*")

# Gives one side's episodes, by role.
RowsOf = Callable[[str], Sequence[EpisodeResult] | None]


class _EpisodeKey(NamedTuple):
    evaluation: str
    role: str
    number: int
    case: str | None = None

    def not_recorded(self, why: str) -> NotRecorded:
        return NotRecorded(self.evaluation, self.role, self.number, why, self.case)


class RecordingQueue:
    """Chooses the episodes to record. `limit` is how many of each evaluation, or their numbers."""

    def __init__(self, limit: int | Sequence[int]) -> None:
        self._limit = limit
        self._lock = threading.Lock()
        # By path within the results folder: where the file waits until the reports are written.
        self._files: dict[str, Path] = {}
        self._staging: tempfile.TemporaryDirectory[str] | None = None
        self._file_numbers = itertools.count()
        self._jobs: dict[str, list[RecordingJob]] = {}
        # The chosen episodes in order, each with whether it goes on the page.
        self._on_page: dict[_EpisodeKey, bool] = {}
        self._outcomes: dict[_EpisodeKey, Recording | NotRecorded] = {}
        self._clips: dict[_EpisodeKey, Clip] = {}
        self._action_effects: dict[str, ActionEffect] = {}
        self._case_jobs: dict[str, list[RecordingJob]] = {}

    def add_case(self, name: str, batch: BatchSpec, row: EpisodeResult, reason: str) -> None:
        """Have one side's run of a case recorded, once."""
        episode = _EpisodeKey(batch.evaluation, batch.role, row.number, name)
        with self._lock:
            if self._limit and episode not in self._on_page:
                self._on_page[episode] = True
                self._case_jobs.setdefault(batch.evaluation, []).append(RecordEpisodes(batch, ((row, reason),), name))

    def next_job(self, plan: EvaluationPlan, rows_of: RowsOf, take: bool) -> RecordingJob | bool:
        """Return a complete evaluation's next job or False. Without `take`, say only whether there is one."""
        with self._lock:
            if not self._limit:
                return False
            if plan.name not in self._jobs:
                self._jobs[plan.name] = self._plan_jobs(plan, rows_of)
            jobs = self._case_jobs.get(plan.name) or self._jobs[plan.name]
            if jobs and take:
                return jobs.pop(0)
            return bool(jobs)

    def _plan_jobs(self, plan: EvaluationPlan, rows_of: RowsOf) -> list[RecordingJob]:
        from pytest_policyeval.recording.selection import choose
        from pytest_policyeval.results.result import Result

        results = {role: Result(rows_of(role) or (), plan.rules) for role in plan.checkpoints}
        by_batch: dict[BatchSpec, list[tuple[EpisodeResult, str]]] = {}
        policy_episodes = 0
        for role, row, reason in choose(results, self._limit):
            if plan.is_stored(role):
                continue
            if role == POLICY:
                policy_episodes += 1
            self._on_page[_EpisodeKey(plan.name, role, row.number)] = policy_episodes <= _EPISODES_ON_THE_PAGE
            batch = plan.batch_spec(role, row.number // plan.batch)
            by_batch.setdefault(batch, []).append((row, reason))
        jobs: list[RecordingJob] = []
        for batch, chosen in by_batch.items():
            for start in range(0, len(chosen), _EPISODES_IN_A_JOB):
                jobs.append(RecordEpisodes(batch, tuple(chosen[start : start + _EPISODES_IN_A_JOB])))
        success = results[POLICY].success
        if success and success.rate < _MEASURE_EFFECT_BELOW and plan.checkpoints[POLICY].reference != "noop":
            jobs.append(MeasureActionEffect(plan.name))
        return jobs

    def accept(self, result: RecordingResult) -> None:
        with self._lock:
            match result:
                case ActionEffect():
                    self._action_effects[result.evaluation] = result
                case Traces():
                    self._store(result.contents)
                case NotRecorded():
                    self._outcomes[_EpisodeKey(result.evaluation, result.role, result.episode, result.case)] = result
                case Recorded():
                    self._accept_recording(result)

    def _accept_recording(self, result: Recorded) -> None:
        episode = _EpisodeKey(result.evaluation, result.recording.role, result.recording.episode, result.case)
        try:
            self._store(result.contents)
        except OSError as error:
            self._outcomes[episode] = episode.not_recorded(f"its files could not be stored ({error.strerror}).")
            return
        self._outcomes[episode] = result.recording
        if self._on_page[episode]:
            self._clips[episode] = result.clip

    def _store(self, contents: Mapping[str, bytes]) -> None:
        """Keep all of the files, or none."""
        if self._staging is None:
            self._staging = tempfile.TemporaryDirectory(prefix="policyeval-")
        stored = {}
        for name, content in contents.items():
            stored[name] = Path(self._staging.name, str(next(self._file_numbers)))
            stored[name].write_bytes(content)
        self._files |= stored

    def with_recordings(self, evaluation: EvaluationSummary) -> EvaluationSummary:
        chosen = [episode for episode in self._on_page if episode.evaluation == evaluation.name]
        # Cases come in the order in which workers finished them.
        chosen.sort(key=lambda episode: episode.case or "")
        outcomes = {each: self._outcomes.get(each) or each.not_recorded("the run stopped first.") for each in chosen}
        recorded = {each: outcome for each, outcome in outcomes.items() if isinstance(outcome, Recording)}
        own = [each for each in recorded if each.case is None]
        return replace(
            evaluation,
            recordings=[recorded[each] for each in own],
            clips={(each.role, each.number): self._clips[each] for each in own if each in self._clips},
            case_recordings=[
                CaseRecording(each.case, recorded[each], self._clips[each]) for each in recorded if each.case
            ],
            unrecorded=[outcome for outcome in outcomes.values() if isinstance(outcome, NotRecorded)],
            action_effect=self._action_effects.get(evaluation.name),
        )

    def files_of(self, run: RunSummary) -> dict[str, Path]:
        """Return the stored files, without the traces of episodes that were simulated beyond an early stop."""
        kept = {traces_folder(each.name): each.episodes for each in run.evaluations if each.stopped_early}

        def is_reported(name: str) -> bool:
            trace = _TRACE_PATH.fullmatch(name)
            if trace is None or trace["folder"] not in kept:
                return True
            return int(trace["episode"]) < kept[trace["folder"]]

        return {name: path for name, path in self._files.items() if is_reported(name)}

    def close(self) -> None:
        if self._staging is not None:
            self._staging.cleanup()
