"""The part of a recording that goes into report.html."""

import math
from collections.abc import Iterable, Sequence

from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.schema.recordings import Clip

from .capture import Capture, spread

_MOST_FRAMES = 100
_MOST_POINTS = 300
_MOST_SERIES = 12


def clip_of(row: EpisodeResult, tape: Capture, frames: Sequence[tuple[int, bytes]], seconds: float) -> Clip:
    kept = spread(len(tape.steps) - 1, _MOST_POINTS)

    def series(values: Iterable[float]) -> list[float | None]:
        listed = list(values)
        return [float(f"{listed[i]:.5g}") if math.isfinite(listed[i]) else None for i in kept]

    signals: dict[str, Iterable[float]] = {}
    for name, values in tape.signals.items():
        signals |= {name: values} if values.ndim == 1 else {f"{name}[{i}]": each for i, each in enumerate(values.T)}
    return Clip(
        steps=row.steps,
        step_seconds=seconds,
        frames=[frames[index] for index in spread(len(frames), _MOST_FRAMES)],
        sampled_steps=[tape.steps[1 + index] for index in kept],
        signals={name: series(values) for name, values in list(signals.items())[:_MOST_SERIES]},
        actions={
            name: series(action[column] for action in tape.actions[1:])
            for column, name in enumerate(tape.action_names[:_MOST_SERIES])
        },
        reward=series(tape.rewards[1:]),
    )
