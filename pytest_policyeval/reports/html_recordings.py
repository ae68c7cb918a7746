"""The recordings and their clips, as data for the page's player."""

import base64
from collections.abc import Mapping, Sequence
from math import isfinite
from typing import Any
from urllib.parse import quote

from ..evaluation.summary import EvaluationSummary
from ..records.recordings import Clip, Recording
from ..records.text import printable

_FILE_TITLES = {"mcap": "MCAP", "mp4": "MP4", "lichtblick": "Lichtblick layout", "foxglove": "Foxglove layout"}


def file_links(recording: Recording) -> list[tuple[str, str]]:
    """(title, address). The "./" keeps any path from being read as another site."""
    return [
        (_FILE_TITLES.get(kind, kind), "./" + quote(path, errors="surrogateescape"))
        for kind, path in recording.files.items()
    ]


def recording_data(evaluation: EvaluationSummary) -> list[dict[str, Any]]:
    return [
        {
            "role": recording.role,
            "episode": recording.episode,
            "reason": recording.reason,
            "name": printable(recording.files["mcap"].rpartition("/")[2]),
            "links": file_links(recording),
            "noVideo": recording.no_video and printable(recording.no_video),
            "clip": _clip(clip) if (clip := evaluation.clips.get((recording.role, recording.episode))) else None,
        }
        for recording in evaluation.recordings
    ]


def _clip(clip: Clip) -> dict[str, Any]:
    return {
        "steps": clip.steps,
        "stepSeconds": clip.step_seconds,
        "frameSteps": [int(step) for step, _ in clip.frames],
        "frames": [base64.b64encode(jpeg).decode() for _, jpeg in clip.frames],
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
