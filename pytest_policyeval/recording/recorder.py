"""This module does a worker's recording jobs. Nothing that goes wrong here changes a verdict."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from pytest_policyeval.recording.mcap.layouts import layouts
from pytest_policyeval.recording.mcap.writer import mcap_bytes
from pytest_policyeval.recording.video.render import Rendering
from pytest_policyeval.recording.video.subprocess_main import Video
from pytest_policyeval.rollout.episode import Episode
from pytest_policyeval.rollout.loop import Heartbeat
from pytest_policyeval.rollout.runner import Runner
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.schema.recordings import (
    BEYOND_VIDEO_LIMIT,
    RECORDINGS,
    MeasureActionEffect,
    NotRecorded,
    Recorded,
    RecordEpisodes,
    Recording,
    RecordingJob,
    RecordingResult,
    file_name,
)

from .action_effect import measure_action_effect
from .capture import Capture, CapturedEpisode, CaptureObserver
from .clips import clip_of
from .replay_limits import Timed, limited_heartbeat

# This stands in for the control period of a task that has none.
_NOMINAL_STEP_SECONDS = 0.05
# A traced value with more columns than this is not recorded.
_MAX_SIGNAL_COLUMNS = 32
_NOT_REPEATED = (
    "a replay did not repeat what was judged, and would have shown another episode. "
    "The policy or the task is not repeatable: look for an unseeded generator, or state with no reset()."
)


class JobResults(NamedTuple):
    """A job's results. Read `soon` first. `later` waits for camera frames, so other jobs may come before it."""

    soon: Iterable[RecordingResult]
    later: Iterable[RecordingResult] = ()


def do_recording_job(runner: Runner, job: RecordingJob, heartbeat: Heartbeat, timed: Timed) -> JobResults:
    """Do one recording job.

    Args:
        runner: The runner of the job's evaluation.
        job: The episodes to record, or the request to measure the actions' effect.
        heartbeat: What to call on every step.
        timed: What puts each replay under the run's time-out.
    """
    if isinstance(job, MeasureActionEffect):
        effect = measure_action_effect(runner, heartbeat, timed)
        return JobResults([] if effect is None else [effect])
    step_seconds = runner.setup.task.dt or _NOMINAL_STEP_SECONDS
    rows = [row for row, _ in job.episodes]
    try:
        captures = _replay(runner, job, heartbeat, timed)
        episodes = [CapturedEpisode(row, captures[row.number]) for row in rows if row.number in captures]
        filmed = [each for each in episodes if each.row.number in job.filmed]
        videos: Iterable[Video] = ()
        if filmed:
            videos = Rendering(runner.job, filmed, step_seconds, brief=job.brief).videos()
    except Exception as error:
        return JobResults(_not_recorded(job, rows, _failure(error)))
    unfilmed = [each for each in episodes if each.row.number not in job.filmed]
    no_videos = [Video(why_missing=BEYOND_VIDEO_LIMIT)] * len(unfilmed)
    unrepeated = _not_recorded(job, [row for row in rows if row.number not in captures], _NOT_REPEATED)
    soon = chain(unrepeated, _written(job, unfilmed, no_videos, step_seconds))
    return JobResults(soon, _written(job, filmed, videos, step_seconds))


def _written(
    job: RecordEpisodes, episodes: Sequence[CapturedEpisode], videos: Iterable[Video], step_seconds: float
) -> Iterator[Recorded | NotRecorded]:
    """Yield each episode's recording, or the reason why it has none."""
    reasons = {row.number: reason for row, reason in job.episodes}
    waiting = [episode.row for episode in episodes]
    try:
        for episode, video in zip(episodes, videos, strict=True):
            yield _recorded(job, reasons[episode.row.number], episode, video, step_seconds)
            del waiting[0]
    except Exception as error:
        yield from _not_recorded(job, waiting, _failure(error))


def _not_recorded(job: RecordEpisodes, rows: Iterable[EpisodeResult], why: str) -> list[NotRecorded]:
    return [NotRecorded(job.evaluation, job.batch.role, row.number, why, job.case) for row in rows]


def _failure(error: Exception) -> str:
    first_line = next(iter(str(error).splitlines()), "")
    return f"recording failed with {type(error).__name__}: {first_line}"


def _replay(runner: Runner, job: RecordEpisodes, heartbeat: Heartbeat, timed: Timed) -> dict[int, Capture]:
    """Return, by number, a capture of each episode whose replay has the digest that was judged."""
    width = job.batch.width
    captures: dict[int, Capture] = {}
    # Stepping only the wanted rows is quicker. Where rows share a global generator it gives other
    # episodes, so the second try steps the whole batch.
    for only_wanted in (True, False):
        rows = {row.number: row for row, _ in job.episodes if row.number not in captures}
        if not rows:
            break
        observer = CaptureObserver({number % width: row.steps for number, row in rows.items()})
        numbers = list(rows) if only_wanted else None
        with timed():
            episodes = runner.rerun(job.batch, limited_heartbeat(runner, heartbeat), [observer], numbers)
        for episode in episodes:
            if episode.number in rows and episode._outcome.digest == rows[episode.number].digest:
                capture = observer.captures[episode.number % width]
                _add_signals(capture, episode)
                captures[episode.number] = capture
    return captures


def _add_signals(capture: Capture, episode: Episode) -> None:
    """Add the episode's numeric traces to the capture, at the steps that it sampled."""
    if len(capture.steps) <= 1:
        return
    # A trace has no row for the start, so its first row is step 1.
    indices = np.array(capture.steps[1:]) - 1
    for name in episode.trace:
        trace = np.asarray(episode.trace[name])
        is_numeric = trace.dtype.kind in "fiub"
        if is_numeric and 0 < trace[0].size <= _MAX_SIGNAL_COLUMNS:
            sampled = trace[indices].astype(float)
            if sampled.ndim > 1:
                sampled = sampled.reshape(len(sampled), -1)
            capture.signals[str(name)] = sampled


def _recorded(
    job: RecordEpisodes, reason: str, episode: CapturedEpisode, video: Video, step_seconds: float
) -> Recorded:
    """Return an episode's files, and its clip if it goes on the page."""
    row, capture = episode
    name, role = job.evaluation, job.batch.role
    subject = file_name(name)
    if job.case is not None:
        subject += f"-{file_name(job.case)}"
    stem = f"{RECORDINGS}/{subject}-episode-{row.number}-{role}"
    metadata = {
        "evaluation": name,
        "role": role,
        "episode": str(row.number),
        "seed": str(row.seed),
        "digest": row.digest,
        **{f"condition:{condition}": str(value) for condition, value in row.conditions.items()},
    }
    paths = {"mcap": f"{stem}.mcap"}
    contents = {paths["mcap"]: mcap_bytes(row, capture, video.frames, step_seconds, metadata)}
    for viewer, layout in layouts(row, capture, has_camera=bool(video.frames)).items():
        paths[viewer] = f"{stem}.{viewer}.json"
        contents[paths[viewer]] = layout
    if video.mp4:
        paths["mp4"] = f"{stem}.mp4"
        contents[paths["mp4"]] = video.mp4
    recording = Recording(role, row.number, reason, paths, video.why_missing)
    clip = None
    if row.number in job.on_page:
        clip = clip_of(row, capture, video.frames, step_seconds)
    return Recorded(name, recording, clip, contents, job.case)
