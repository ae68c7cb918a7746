"""This module turns recordings and their clips into data for the page's player."""

import base64
from collections import Counter
from collections.abc import Mapping, Sequence
from math import isfinite
from typing import Any, NamedTuple
from urllib.parse import quote

from pytest_policyeval.base.formatting import printable
from pytest_policyeval.results.summary import EvaluationSummary
from pytest_policyeval.schema.recordings import Clip, Recording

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
    episode: int
    frame_bytes: int


def file_links(recording: Recording) -> list[Link]:
    """Return a link to each file of a recording."""
    links = []
    for kind, path in recording.files.items():
        # The "./" keeps any path from being read as another site.
        address = "./" + quote(path, errors="surrogateescape")
        links.append(Link(_FILE_TITLES.get(kind, kind), address))
    return links


def recording_data(evaluations: Sequence[EvaluationSummary]) -> list[list[dict[str, Any]]]:
    """Return a list of recordings for each evaluation, as static/player.js reads them."""
    data = []
    for evaluation, with_frames in zip(evaluations, _episodes_with_frames(evaluations), strict=True):
        data.append([_recording(evaluation, each, each.episode in with_frames) for each in evaluation.recordings])
    return data


def _episodes_with_frames(evaluations: Sequence[EvaluationSummary]) -> list[set[int]]:
    """Return, for each evaluation, the episodes whose frames fit in the page.

    Every evaluation gets its first episode before any gets its second.
    """
    candidates = []
    for index, evaluation in enumerate(evaluations):
        sizes: Counter[int] = Counter()
        for recording in evaluation.recordings:
            if clip := evaluation.clips.get((recording.role, recording.episode)):
                sizes[recording.episode] += sum(len(jpeg) for _, jpeg in clip.frames)
        for rank, (episode, size) in enumerate(sizes.items()):
            candidates.append(_Candidate(rank, index, episode, size))

    chosen: list[set[int]] = [set() for _ in evaluations]
    bytes_left = _FRAME_BYTES
    for candidate in sorted(candidates):
        if candidate.frame_bytes <= bytes_left:
            chosen[candidate.evaluation_index].add(candidate.episode)
            bytes_left -= candidate.frame_bytes
    return chosen


def _recording(evaluation: EvaluationSummary, recording: Recording, with_frames: bool) -> dict[str, Any]:
    clip = evaluation.clips.get((recording.role, recording.episode))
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
