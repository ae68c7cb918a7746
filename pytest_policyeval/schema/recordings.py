"""What is kept of a recorded episode."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .batch import BatchSpec
from .episode_result import EpisodeResult

RECORDINGS = "recordings"
# Why an episode was chosen.
FAILURE, REGRESSION, BASELINE_RUN, LOWEST_REWARD = "failure", "regression", "baseline's run", "lowest reward"
UNSAFE, FALSE_SAFE, ASKED_FOR = "unsafe", "unsafe, but certified", "asked for"


@dataclass(frozen=True)
class Recording:
    role: str
    episode: int
    reason: str
    # "mcap", "lichtblick", "foxglove" and perhaps "mp4" -> a path within the results folder, with forward slashes.
    files: Mapping[str, str]
    # Why it has no camera frames; None where it has them.
    no_video: str | None


@dataclass(frozen=True)
class Clip:
    """A recording, small enough for report.html. Step 0 is the start, and the last step is the ending."""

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


class RecordEpisodes(NamedTuple):
    """A job to run these episodes of a batch again, and record them. Each comes with the reason for choosing it."""

    batch: BatchSpec
    episodes: tuple[tuple[EpisodeResult, str], ...]

    @property
    def evaluation(self) -> str:
        return self.batch.evaluation


class MeasureActionEffect(NamedTuple):
    """A job to measure how differently a few episodes go with the policy and with `noop`."""

    evaluation: str


RecordingJob = RecordEpisodes | MeasureActionEffect


class Recorded(NamedTuple):
    evaluation: str
    recording: Recording
    clip: Clip
    # By path within the results folder.
    contents: Mapping[str, bytes]


class NotRecorded(NamedTuple):
    evaluation: str
    role: str
    episode: int
    why: str


class ActionEffect(NamedTuple):
    evaluation: str
    # The policy's effect on the motion, as a share of the motion that there is without it.
    effect: float
    largest_action: float


class Traces(NamedTuple):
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
    return f"traces/{file_name(evaluation)}"
