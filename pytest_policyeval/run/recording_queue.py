"""The controller's side of recording: it hands out chores, and keeps on disk what workers send back."""

from __future__ import annotations

import itertools
import math
import re
import tempfile
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.schema.plan import POLICY, EvaluationPlan, Shard
from pytest_policyeval.schema.recordings import (
    ActionEffect,
    Clip,
    MeasureActionEffect,
    NotRecorded,
    RecordEpisodes,
    Recording,
    RecordingJob,
    RecordingResult,
    Traces,
    traces_folder,
)

if TYPE_CHECKING:
    from pytest_policyeval.results.summary import EvaluationSummary, RunSummary

# A worker holds one chore's episodes in memory, and the page holds this many episodes' clips.
_EPISODES_IN_A_CHORE = 10
_EPISODES_ON_THE_PAGE = 10
# Below this success rate, it is worth a few more episodes to see whether the actions do anything.
_CONTROL_BELOW = 0.8

_Key = tuple[str, str, int]


class RecordingQueue:
    def __init__(self, limit: int | Sequence[int]) -> None:
        """`limit` is how many episodes to choose, or their numbers."""
        #: Path within the results folder -> where the file waits until the reports are written.
        self.files: dict[str, Path] = {}
        self._limit = limit
        self._lock = threading.Lock()
        self._staging: tempfile.TemporaryDirectory[str] | None = None
        self._names = itertools.count()
        self._chores: dict[str, list[RecordingJob]] = {}
        # By (evaluation, role, episode). The chosen are in order, each with whether it goes on the page.
        self._chosen: dict[_Key, bool] = {}
        self._outcomes: dict[_Key, Recording | NotRecorded] = {}
        self._clips: dict[_Key, Clip] = {}
        self._controls: dict[str, ActionEffect] = {}

    def chore(
        self, plan: EvaluationPlan, rows: Callable[[str], Sequence[EpisodeResult] | None], take: bool
    ) -> RecordingJob | bool:
        """For an evaluation that has all its rows: the next chore, or without `take`, whether there is one."""
        with self._lock:
            if plan.name not in self._chores:
                self._chores[plan.name] = self._plan(plan, rows) if self._limit else []
            chores = self._chores[plan.name]
            return chores.pop(0) if chores and take else bool(chores)

    def _plan(self, plan: EvaluationPlan, rows: Callable[[str], Sequence[EpisodeResult] | None]) -> list[RecordingJob]:
        from pytest_policyeval.recording.selection import choose
        from pytest_policyeval.results.result import Result

        results = {role: Result(rows(role) or (), plan.rules) for role in plan.checkpoints}
        by_shard: dict[Shard, list[tuple[EpisodeResult, str]]] = {}
        episodes = 0
        for role, row, reason in choose(results, self._limit):
            episodes += role == POLICY
            self._chosen[plan.name, role, row.number] = episodes <= _EPISODES_ON_THE_PAGE
            by_shard.setdefault(Shard(plan.name, role, row.number // plan.batch), []).append((row, reason))
        chores: list[RecordingJob] = [
            RecordEpisodes(shard, tuple(chosen[start : start + _EPISODES_IN_A_CHORE]))
            for shard, chosen in by_shard.items()
            for start in range(0, len(chosen), _EPISODES_IN_A_CHORE)
        ]
        success = results[POLICY].success
        struggles = success and success.rate < _CONTROL_BELOW and plan.checkpoints[POLICY].reference != "noop"
        return [*chores, MeasureActionEffect(plan.name)] if struggles else chores

    def accept(self, finding: RecordingResult) -> None:
        with self._lock:
            if isinstance(finding, ActionEffect):
                self._controls[finding.evaluation] = finding
            elif isinstance(finding, Traces):
                self.files |= {name: self._stored(content) for name, content in finding.contents.items()}
            elif isinstance(finding, NotRecorded):
                self._outcomes[finding.evaluation, finding.role, finding.episode] = finding
            else:
                key = (finding.evaluation, finding.recording.role, finding.recording.episode)
                try:
                    self.files |= {name: self._stored(content) for name, content in finding.contents.items()}
                except OSError as error:
                    self._outcomes[key] = NotRecorded(*key, f"its files could not be stored ({error.strerror}).")
                    return
                self._outcomes[key] = finding.recording
                if self._chosen[key]:
                    self._clips[key] = finding.clip

    def _stored(self, content: bytes) -> Path:
        self._staging = self._staging or tempfile.TemporaryDirectory(prefix="policyeval-")
        path = Path(self._staging.name, str(next(self._names)))
        path.write_bytes(content)
        return path

    def completed(self, evaluation: EvaluationSummary) -> EvaluationSummary:
        name = evaluation.plan.name
        keys = [key for key in self._chosen if key[0] == name]
        outcomes = [self._outcomes.get(key, NotRecorded(*key, "the run stopped first.")) for key in keys]
        return replace(
            evaluation,
            recordings=[each for each in outcomes if isinstance(each, Recording)],
            clips={key[1:]: self._clips[key] for key in keys if key in self._clips},
            unrecorded=[each for each in outcomes if isinstance(each, NotRecorded)],
            control=self._controls.get(name),
        )

    def files_of(self, run: RunSummary) -> dict[str, Path]:
        """Without the traces of episodes that were simulated beyond an early stop."""
        kept = {traces_folder(each.name): each.episodes for each in run.evaluations if each.stopped_early}

        def reported(name: str) -> bool:
            trace = re.fullmatch(r"(traces/[^/]+)/\w+/episode-(\d+)/.*", name)
            return trace is None or int(trace[2]) < kept.get(trace[1], math.inf)

        return {name: path for name, path in self.files.items() if reported(name)}

    def close(self) -> None:
        if self._staging is not None:
            self._staging.cleanup()
