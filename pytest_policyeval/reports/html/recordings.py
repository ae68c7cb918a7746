"""The recordings and their clips, as data for the page's player."""

import base64
from collections import Counter
from collections.abc import Mapping, Sequence
from math import isfinite
from typing import Any
from urllib.parse import quote

from pytest_policyeval.base.formatting import printable
from pytest_policyeval.results.summary import EvaluationSummary
from pytest_policyeval.schema.recordings import Clip, Recording

# JPEG bytes for the whole page, which would otherwise grow by megabytes with every evaluation.
_FRAME_BYTES = 24_000_000
_FILE_TITLES = {"mcap": "MCAP", "mp4": "MP4", "lichtblick": "Lichtblick layout", "foxglove": "Foxglove layout"}


def file_links(recording: Recording) -> list[tuple[str, str]]:
    """(title, address). The "./" keeps any path from being read as another site."""
    return [
        (_FILE_TITLES.get(kind, kind), "./" + quote(path, errors="surrogateescape"))
        for kind, path in recording.files.items()
    ]


def recording_data(evaluations: Sequence[EvaluationSummary]) -> list[list[dict[str, Any]]]:
    """A list for each evaluation."""
    filmed = _episodes_with_frames(evaluations)
    return [
        [_recording(evaluation, each, (index, each.episode) in filmed) for each in evaluation.recordings]
        for index, evaluation in enumerate(evaluations)
    ]


def _episodes_with_frames(evaluations: Sequence[EvaluationSummary]) -> set[tuple[int, int]]:
    """(evaluation's position, episode). Every evaluation gets its first episode before any gets its second."""
    candidates = []
    for index, evaluation in enumerate(evaluations):
        sizes: Counter[int] = Counter()
        for recording in evaluation.recordings:
            if clip := evaluation.clips.get((recording.role, recording.episode)):
                sizes[recording.episode] += sum(len(jpeg) for _, jpeg in clip.frames)
        candidates += [(rank, index, episode, size) for rank, (episode, size) in enumerate(sizes.items())]
    chosen, room = set(), _FRAME_BYTES
    for _, index, episode, size in sorted(candidates):
        if size <= room:
            chosen.add((index, episode))
            room -= size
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
    """Pairs, because a JavaScript object would reorder names that look like numbers."""
    return [(printable(name), [_rounded(value) for value in values]) for name, values in named.items()]


def _rounded(value: float | None) -> float | None:
    if value is None:
        return None
    rounded = float(f"{value:.4g}")
    return rounded if isfinite(rounded) else None
