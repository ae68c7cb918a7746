"""This module cuts a recording down to the clip that goes into report.html."""

import math
from collections.abc import Iterable, Sequence

from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.schema.recordings import Clip

from .capture import Capture, evenly_spaced
from .page_scene import scene_of

_MAX_FRAMES = 100
_MAX_POINTS = 300
_MAX_SERIES = 12


def clip_of(row: EpisodeResult, capture: Capture, frames: Sequence[tuple[int, bytes]], step_seconds: float) -> Clip:
    """Return a clip with a sample of an episode's frames, signals, actions and rewards.

    Args:
        row: The episode's result.
        capture: The episode's samples.
        frames: The camera's frames as (step, JPEG), if there are any.
        step_seconds: The duration of a step, in seconds.
    """
    # The start has no action and no reward, so the series begin with the sample after it.
    steps = capture.steps[1:]
    kept = evenly_spaced(len(steps), _MAX_POINTS)

    signals: dict[str, Iterable[float]] = {}
    for name, values in capture.signals.items():
        if values.ndim == 1:
            signals[name] = values
        else:
            for column in range(values.shape[1]):
                signals[f"{name}[{column}]"] = values[:, column]
    actions = {}
    for column, name in enumerate(capture.action_names[:_MAX_SERIES]):
        actions[name] = _series([action[column] for action in capture.actions[1:]], kept)

    return Clip(
        steps=row.steps,
        step_seconds=step_seconds,
        frames=[frames[index] for index in evenly_spaced(len(frames), _MAX_FRAMES)],
        sampled_steps=[steps[index] for index in kept],
        signals={name: _series(signals[name], kept) for name in list(signals)[:_MAX_SERIES]},
        actions=actions,
        reward=_series(capture.rewards[1:], kept),
        scene=scene_of(capture),
        failures=row.first_failures,
    )


def _series(values: Iterable[float], kept: Sequence[int]) -> list[float | None]:
    listed = list(values)
    return [_rounded(listed[index]) for index in kept]


def _rounded(value: float) -> float | None:
    if not math.isfinite(value):
        return None
    return float(f"{value:.5g}")
