"""This module writes the two small files that `--policy-traces` keeps for every episode."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from pytest_policyeval.rollout.episode import Episode
from pytest_policyeval.schema.batch import BatchSpec
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.schema.recordings import Traces, traces_folder

_RESULT_FIELDS = (
    "seed",
    "success",
    "ending",
    "steps",
    "duration",
    "total_reward",
    "problem",
    "digest",
    "checks",
    "metrics",
)


def traces_of(spec: BatchSpec, episodes: Sequence[Episode], rows: Sequence[EpisodeResult], dt: float | None) -> Traces:
    """Return result.json and physics.jsonl for each episode of a batch.

    Args:
        spec: The batch that ran.
        episodes: Its episodes.
        rows: Their results, in the same order.
        dt: The control period in seconds, or None if the task has none.
    """
    contents = {}
    for episode, row in zip(episodes, rows, strict=True):
        folder = f"{traces_folder(spec.evaluation)}/{spec.role}/episode-{row.number}"
        facts = {name: value for name, value in asdict(row).items() if name in _RESULT_FIELDS}
        result = {"evaluation": spec.evaluation, "role": spec.role, "episode": row.number, **facts}
        if row.conditions:
            result["conditions"] = row.conditions
        text = json.dumps(result, indent=1, allow_nan=False) + "\n"
        contents[f"{folder}/result.json"] = text.encode()
        contents[f"{folder}/physics.jsonl"] = "".join(_physics_lines(episode, dt)).encode()
    return Traces(contents)


def _physics_lines(episode: Episode, dt: float | None) -> Iterator[str]:
    """Yield a line for the start and for each step. A value that is unknown or not finite is null."""
    trajectory = episode._outcome.evidence.trajectory
    positions, forces = trajectory.positions, trajectory.contact_forces
    for step in range(episode.steps + 1):
        line: dict[str, object] = {"step": step, "time": None, "position": None, "max_contact_force": None}
        if dt is not None:
            line["time"] = round(step * dt, 12)
        if positions is not None:
            position = positions[step].tolist()
            if position and all(map(math.isfinite, position)):
                line["position"] = position
        if forces is not None and step > 0:
            force = float(forces[step - 1])
            if math.isfinite(force):
                line["max_contact_force"] = force
        yield json.dumps(line) + "\n"
