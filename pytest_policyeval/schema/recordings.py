"""This module defines the jobs that record episodes, and their results."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .batch import BatchSpec
from .episode_result import EpisodeResult
from .scene import Scene

RECORDINGS = "recordings"
# Why an episode was chosen.
FAILURE = "failure"
REGRESSION = "regression"
BASELINE_RUN = "baseline's run"
LOWEST_REWARD = "lowest reward"
UNSAFE = "unsafe"
FALSE_SAFE = "unsafe, but certified"
ASKED_FOR = "asked for"
# Why a recording that could have camera frames has none.
BEYOND_VIDEO_LIMIT = "it is beyond the limit of --policy-video."


@dataclass(frozen=True)
class Recording:
    """A recording lists the files that were written for one episode."""

    role: str
    episode: int
    reason: str
    # "mcap", "lichtblick", "foxglove" and perhaps "mp4" -> a path within the results folder, with forward slashes.
    files: Mapping[str, str]
    # Why it has no camera frames; None where it has them.
    no_video: str | None

    @property
    def has_failed_video(self) -> bool:
        return self.no_video not in (None, BEYOND_VIDEO_LIMIT)


@dataclass(frozen=True)
class Clip:
    """A clip is a recording cut down for report.html. Step 0 is the start, and the last step is the ending."""

    steps: int
    # The task's control period, or a nominal one where it has none.
    step_seconds: float
    # (step, JPEG), at most about a hundred; none where there is no video.
    frames: Sequence[tuple[int, bytes]]
    # The steps at which the series are sampled, from 1 on, and their values there. None stands for an absent value.
    sampled_steps: Sequence[int]
    signals: Mapping[str, Sequence[float | None]]
    actions: Mapping[str, Sequence[float | None]]
    reward: Sequence[float | None]
    # None for a simulator other than MuJoCo.
    scene: Scene | None = None
    # (step, check) for each check that is known to have first failed at a step, earliest first.
    failures: Sequence[tuple[int, str]] = ()


class RecordEpisodes(NamedTuple):
    """This job runs some episodes of a batch again, and records them."""

    batch: BatchSpec
    # Each episode comes with the reason for choosing it.
    episodes: tuple[tuple[EpisodeResult, str], ...]
    # The name of the case that they show. It is None for an evaluation's own episodes.
    case: str | None = None
    # The numbers of those that get camera frames.
    filmed: frozenset[int] = frozenset()
    # Whether few frames will do.
    brief: bool = False
    # The numbers of those that report.html plays, and that so need a clip.
    on_page: frozenset[int] = frozenset()

    @property
    def evaluation(self) -> str:
        return self.batch.evaluation


class MeasureActionEffect(NamedTuple):
    """This job measures how differently a few episodes go with the policy and with `noop`."""

    evaluation: str


RecordingJob = RecordEpisodes | MeasureActionEffect


class Recorded(NamedTuple):
    """This is a finished recording, with the contents of its files."""

    evaluation: str
    recording: Recording
    # None unless the episode goes on the page.
    clip: Clip | None
    # By path within the results folder.
    contents: Mapping[str, bytes]
    case: str | None = None


class NotRecorded(NamedTuple):
    """This says why a chosen episode could not be recorded."""

    evaluation: str
    role: str
    episode: int
    why: str
    case: str | None = None


class CaseRecording(NamedTuple):
    """This is the recording of one side's run of a found or a pinned case."""

    case: str
    recording: Recording
    clip: Clip


class ActionEffect(NamedTuple):
    """This is the result of a `MeasureActionEffect` job."""

    evaluation: str
    # The policy's effect on the motion, as a share of the motion that there is without it.
    effect: float
    largest_action: float


class Traces(NamedTuple):
    """These are the files that --policy-traces writes for some episodes."""

    # By path within the results folder.
    contents: Mapping[str, bytes]


RecordingResult = Recorded | NotRecorded | ActionEffect | Traces


def file_name(name: str) -> str:
    """Return a name that is safe on any system and in a JUnit attachment, and different for different names."""
    safe = re.sub(r"[^A-Za-z0-9_.-]+", "_", name).lstrip(".-")[:60]
    if safe == name:
        return name
    return safe + hashlib.sha256(name.encode(errors="replace")).hexdigest()[:6]


def traces_folder(evaluation: str) -> str:
    """Return the folder of an evaluation's traces, within the results folder."""
    return f"traces/{file_name(evaluation)}"
