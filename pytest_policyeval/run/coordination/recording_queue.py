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
    LOWEST_REWARD,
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
from pytest_policyeval.schema.scene import Mesh

from .video_budget import Candidates, VideoBudget

if TYPE_CHECKING:
    from pytest_policyeval.recording.selection import Choice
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


def _episodes_of(job: RecordingJob) -> list[_EpisodeKey]:
    if not isinstance(job, RecordEpisodes):
        return []
    return [_EpisodeKey(job.evaluation, job.batch.role, row.number, job.case) for row, _ in job.episodes]


class _Choices(NamedTuple):
    episodes: Sequence[Choice]
    # The policy's success rate, if there is a rule.
    rate: float | None


class RecordingQueue:
    """Chooses the episodes to record.

    Args:
        limit: How many of each evaluation, or their numbers.
        videos: How many of the run's recordings get camera frames, or None for all.
    """

    def __init__(self, limit: int | Sequence[int], videos: int | None = None) -> None:
        self._limit = limit
        self._videos: VideoBudget[_EpisodeKey] = VideoBudget(videos)
        self._choices: dict[str, _Choices] = {}
        # Every clip of a model has the same meshes, which are kept once.
        self._meshes: dict[str, Mesh] = {}
        # Why some that were chosen have no outcome.
        self._why_unfinished: str | None = None
        self._lock = threading.Lock()
        # By path within the results folder: where the file waits until the reports are written.
        self._files: dict[str, Path] = {}
        self._staging: tempfile.TemporaryDirectory[str] | None = None
        self._file_numbers = itertools.count()
        self._jobs: dict[str, list[RecordingJob]] = {}
        # The chosen episodes in order, each with whether it goes on the page.
        self._on_page: dict[_EpisodeKey, bool] = {}
        # Those that a worker has been given.
        self._taken: set[_EpisodeKey] = set()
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
                # Frames are rendered while later jobs run, so those that have any go first.
                first = next((index for index, job in enumerate(jobs) if self._filmed(job)), 0)
                return self._handed_out(jobs.pop(first))
            return bool(jobs)

    @property
    def has_videos_left(self) -> bool:
        return bool(self._limit) and self._videos.is_open

    def share_out_videos(self, complete: Sequence[tuple[EvaluationPlan, RowsOf]], *, are_all: bool) -> None:
        """Choose among these evaluations' recordings those that get camera frames."""
        with self._lock:
            self._videos.share_out([self._candidates(*each) for each in complete], are_all=are_all)

    def _candidates(self, plan: EvaluationPlan, rows_of: RowsOf) -> Candidates[_EpisodeKey]:
        waiting = [each for each in self._on_page if each.evaluation == plan.name and each not in self._taken]
        failures = sorted((each for each in waiting if each.case), key=lambda each: (each.case, each.role != POLICY))
        others: list[_EpisodeKey] = []
        for role, row, reason in self._choose(plan, rows_of).episodes:
            episode = _EpisodeKey(plan.name, role, row.number)
            if episode in self._taken:
                continue
            if reason == LOWEST_REWARD:
                others.append(episode)
            else:
                failures.append(episode)
        return Candidates(failures, others)

    def _filmed(self, job: RecordingJob) -> frozenset[int]:
        return frozenset(each.number for each in _episodes_of(job) if self._videos.allows(each))

    def _handed_out(self, job: RecordingJob) -> RecordingJob:
        if not isinstance(job, RecordEpisodes):
            return job
        self._taken.update(_episodes_of(job))
        on_page = frozenset(each.number for each in _episodes_of(job) if self._on_page[each])
        return job._replace(filmed=self._filmed(job), brief=self._videos.is_limited, on_page=on_page)

    def _choose(self, plan: EvaluationPlan, rows_of: RowsOf) -> _Choices:
        from pytest_policyeval.recording.selection import choose
        from pytest_policyeval.results.result import Result

        if plan.name not in self._choices:
            results = {role: Result(rows_of(role) or (), plan.rules) for role in plan.checkpoints}
            episodes = [each for each in choose(results, self._limit) if not plan.is_stored(each.role)]
            success = results[POLICY].success
            self._choices[plan.name] = _Choices(episodes, success.rate if success else None)
        return self._choices[plan.name]

    def _plan_jobs(self, plan: EvaluationPlan, rows_of: RowsOf) -> list[RecordingJob]:
        episodes, rate = self._choose(plan, rows_of)
        by_batch: dict[BatchSpec, list[tuple[EpisodeResult, str]]] = {}
        policy_episodes = 0
        for role, row, reason in episodes:
            if role == POLICY:
                policy_episodes += 1
            self._on_page[_EpisodeKey(plan.name, role, row.number)] = policy_episodes <= _EPISODES_ON_THE_PAGE
            batch = plan.batch_spec(role, row.number // plan.batch)
            by_batch.setdefault(batch, []).append((row, reason))
        jobs: list[RecordingJob] = []
        for batch, chosen in by_batch.items():
            for start in range(0, len(chosen), _EPISODES_IN_A_JOB):
                jobs.append(RecordEpisodes(batch, tuple(chosen[start : start + _EPISODES_IN_A_JOB])))
        if rate is not None and rate < _MEASURE_EFFECT_BELOW and plan.checkpoints[POLICY].reference != "noop":
            jobs.append(MeasureActionEffect(plan.name))
        return jobs

    def give_up(self, why: str) -> None:
        self._why_unfinished = self._why_unfinished or why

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
        if result.clip is not None:
            self._clips[episode] = self._sharing_meshes(result.clip)

    def _sharing_meshes(self, clip: Clip) -> Clip:
        if clip.scene is None:
            return clip
        meshes = {key: self._meshes.setdefault(key, mesh) for key, mesh in clip.scene.meshes.items()}
        return replace(clip, scene=clip.scene._replace(meshes=meshes))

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
        why = self._why_unfinished or "the run stopped first."
        outcomes = {each: self._outcomes.get(each) or each.not_recorded(why) for each in chosen}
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
