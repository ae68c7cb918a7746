"""This module turns recordings and their clips into data for the page's player."""

import base64
from collections.abc import Mapping, Sequence
from math import isfinite
from typing import Any, NamedTuple
from urllib.parse import quote

from pytest_policyeval.base.formatting import printable
from pytest_policyeval.results.summary import EvaluationSummary
from pytest_policyeval.schema.recordings import CaseRecording, Clip, Recording

from .scenes import SceneStore

# This limits the JPEGs of the whole page, which would grow by megabytes with every evaluation.
_FRAME_BYTES = 24_000_000
_FILE_TITLES = {"mcap": "MCAP", "mp4": "MP4", "lichtblick": "Lichtblick layout", "foxglove": "Foxglove layout"}


class Link(NamedTuple):
    """A link points from the page to one of a recording's files."""

    title: str
    address: str


class _Candidate(NamedTuple):
    """A candidate is an episode whose frames and scenes may go into the page."""

    rank: int
    evaluation_index: int
    # Its number, or the key of its case.
    episode: str
    clips: Sequence[Clip]


def file_links(recording: Recording) -> list[Link]:
    """Return a link to each file of a recording."""
    links = []
    for kind, path in recording.files.items():
        # The "./" keeps any path from being read as another site.
        address = "./" + quote(path, errors="surrogateescape")
        links.append(Link(_FILE_TITLES.get(kind, kind), address))
    return links


def case_key(recorded: CaseRecording) -> str:
    """Return what the page's data calls the recordings of one case."""
    return f"{recorded.case}/{recorded.recording.episode}"


class RecordingData(NamedTuple):
    """This is what the page's player reads."""

    # Each evaluation's own recordings, and those of its cases.
    evaluations: list[dict[str, Any]]
    # The shapes of each model, and each mesh, by key.
    shared: dict[str, dict[str, Any]]


def recording_data(evaluations: Sequence[EvaluationSummary]) -> RecordingData:
    """Return the recordings as static/player.js reads them."""
    scenes = SceneStore()
    with_scenes: set[tuple[int, str]] = set()
    with_frames: set[tuple[int, str]] = set()
    bytes_left = _FRAME_BYTES
    for candidate in _candidates(evaluations):
        place = candidate.evaluation_index, candidate.episode
        if scenes.admit([clip.scene for clip in candidate.clips if clip.scene]):
            with_scenes.add(place)
        size = sum(len(jpeg) for clip in candidate.clips for _, jpeg in clip.frames)
        if size <= bytes_left:
            with_frames.add(place)
            bytes_left -= size

    def data_of(recording: Recording, clip: Clip | None, place: tuple[int, str]) -> dict[str, Any]:
        if clip is None:
            return _recording(recording, None)
        scene = scenes.data_of(clip.scene) if clip.scene and place in with_scenes else None
        return _recording(recording, _clip(clip, place in with_frames) | {"scene": scene})

    data = []
    for index, evaluation in enumerate(evaluations):
        own = []
        for each in evaluation.recordings:
            own.append(data_of(each, evaluation.clips.get((each.role, each.episode)), (index, str(each.episode))))
        cases: dict[str, list[dict[str, Any]]] = {}
        for recorded in evaluation.case_recordings:
            key = case_key(recorded)
            cases.setdefault(key, []).append(data_of(recorded.recording, recorded.clip, (index, key)))
        data.append({"recordings": own, "cases": cases})
    return RecordingData(data, {"models": scenes.models, "meshes": scenes.meshes})


def _candidates(evaluations: Sequence[EvaluationSummary]) -> list[_Candidate]:
    """Return the cases and the episodes that have clips. Every evaluation's first comes before any one's second."""
    candidates = []
    for index, evaluation in enumerate(evaluations):
        clips: dict[str, list[Clip]] = {}
        for recorded in evaluation.case_recordings:
            clips.setdefault(case_key(recorded), []).append(recorded.clip)
        for recording in evaluation.recordings:
            if clip := evaluation.clips.get((recording.role, recording.episode)):
                clips.setdefault(str(recording.episode), []).append(clip)
        for rank, (episode, its_clips) in enumerate(clips.items()):
            candidates.append(_Candidate(rank, index, episode, its_clips))
    return sorted(candidates, key=lambda each: (each.rank, each.evaluation_index))


def _recording(recording: Recording, clip: dict[str, Any] | None) -> dict[str, Any]:
    return {
        "role": recording.role,
        "episode": recording.episode,
        "reason": recording.reason,
        "name": printable(recording.files["mcap"].rpartition("/")[2]),
        "links": file_links(recording),
        "noVideo": recording.no_video and printable(recording.no_video),
        "clip": clip,
    }


def _clip(clip: Clip, with_frames: bool) -> dict[str, Any]:
    frames = clip.frames if with_frames else ()
    return {
        "steps": clip.steps,
        "stepSeconds": clip.step_seconds,
        "frameSteps": [int(step) for step, _ in frames],
        "frames": [base64.b64encode(jpeg).decode() for _, jpeg in frames],
        "sampledSteps": [int(step) for step in clip.sampled_steps],
        "failures": [(step, printable(name)) for step, name in clip.failures],
        "series": {
            "signal": _series(clip.signals),
            "action": _series(clip.actions),
            "reward": _series({"reward": clip.reward}),
        },
    }


def _series(named: Mapping[str, Sequence[float | None]]) -> list[tuple[str, list[float | None]]]:
    """Return pairs, because a JavaScript object would reorder names that look like numbers."""
    return [(printable(name), [_rounded(value) for value in values]) for name, values in named.items()]


def _rounded(value: float | None) -> float | None:
    if value is None:
        return None
    rounded = float(f"{value:.4g}")
    if not isfinite(rounded):
        return None
    return rounded
