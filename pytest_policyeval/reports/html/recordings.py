"""This module turns recordings and their clips into data for the page's player."""

import base64
from collections import Counter
from collections.abc import Mapping, Sequence
from math import isfinite
from typing import Any, NamedTuple
from urllib.parse import quote

from pytest_policyeval.base.formatting import printable
from pytest_policyeval.results.summary import EvaluationSummary
from pytest_policyeval.schema.recordings import CaseRecording, Clip, Recording

# This limits the JPEGs of the whole page, which would grow by megabytes with every evaluation.
_FRAME_BYTES = 24_000_000
_FILE_TITLES = {"mcap": "MCAP", "mp4": "MP4", "lichtblick": "Lichtblick layout", "foxglove": "Foxglove layout"}


class Link(NamedTuple):
    """A link points from the page to one of a recording's files."""

    title: str
    address: str


class _Candidate(NamedTuple):
    """A candidate is an episode whose frames may go into the page. Candidates sort by priority."""

    rank: int
    evaluation_index: int
    # Its number, or the key of its case.
    episode: str
    frame_bytes: int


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


def recording_data(evaluations: Sequence[EvaluationSummary]) -> list[dict[str, Any]]:
    """Return each evaluation's own recordings, and those of its cases, as static/player.js reads them."""
    data = []
    for evaluation, with_frames in zip(evaluations, _episodes_with_frames(evaluations), strict=True):
        own = []
        for each in evaluation.recordings:
            clip = evaluation.clips.get((each.role, each.episode))
            own.append(_recording(each, clip, str(each.episode) in with_frames))
        cases: dict[str, list[dict[str, Any]]] = {}
        for recorded in evaluation.case_recordings:
            key = case_key(recorded)
            cases.setdefault(key, []).append(_recording(recorded.recording, recorded.clip, key in with_frames))
        data.append({"recordings": own, "cases": cases})
    return data


def _episodes_with_frames(evaluations: Sequence[EvaluationSummary]) -> list[set[str]]:
    """Return, for each evaluation, the cases and the episodes whose frames fit in the page.

    Every evaluation gets its first before any gets its second.
    """
    candidates = []
    for index, evaluation in enumerate(evaluations):
        sizes: Counter[str] = Counter()
        for recorded in evaluation.case_recordings:
            sizes[case_key(recorded)] += _frame_bytes(recorded.clip)
        for recording in evaluation.recordings:
            if clip := evaluation.clips.get((recording.role, recording.episode)):
                sizes[str(recording.episode)] += _frame_bytes(clip)
        for rank, (episode, size) in enumerate(sizes.items()):
            candidates.append(_Candidate(rank, index, episode, size))

    chosen: list[set[str]] = [set() for _ in evaluations]
    bytes_left = _FRAME_BYTES
    for candidate in sorted(candidates):
        if candidate.frame_bytes <= bytes_left:
            chosen[candidate.evaluation_index].add(candidate.episode)
            bytes_left -= candidate.frame_bytes
    return chosen


def _frame_bytes(clip: Clip) -> int:
    return sum(len(jpeg) for _, jpeg in clip.frames)


def _recording(recording: Recording, clip: Clip | None, with_frames: bool) -> dict[str, Any]:
    return {
        "role": recording.role,
        "episode": recording.episode,
        "reason": recording.reason,
        "name": printable(recording.files["mcap"].rpartition("/")[2]),
        "links": file_links(recording),
        "noVideo": recording.no_video and printable(recording.no_video),
        "clip": clip and _clip(clip, with_frames),
    }


def _clip(clip: Clip, with_frames: bool) -> dict[str, Any]:
    frames = clip.frames if with_frames else ()
    return {
        "steps": clip.steps,
        "stepSeconds": clip.step_seconds,
        "frameSteps": [int(step) for step, _ in frames],
        "frames": [base64.b64encode(jpeg).decode() for _, jpeg in frames],
        "sampledSteps": [int(step) for step in clip.sampled_steps],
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
