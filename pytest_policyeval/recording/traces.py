"""`--policy-traces`: two small files for every episode."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from pytest_policyeval.rollout.episode import Episode
from pytest_policyeval.schema.batch import BatchSpec
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.schema.recordings import Traces, traces_folder


def traces_of(spec: BatchSpec, episodes: Sequence[Episode], rows: Sequence[EpisodeResult], dt: float | None) -> Traces:
    contents = {}
    for episode, row in zip(episodes, rows, strict=True):
        folder = f"{traces_folder(batch.evaluation)}/{spec.role}/episode-{row.number}"
        facts = {name: value for name, value in asdict(row).items() if name in _RESULT}
        result = {"evaluation": spec.evaluation, "role": spec.role, "episode": row.number, **facts}
        contents[f"{folder}/result.json"] = (json.dumps(result, indent=1, allow_nan=False) + "\n").encode()
        contents[f"{folder}/physics.jsonl"] = "".join(_lines(episode, dt)).encode()
    return Traces(contents)


_RESULT = ("seed", "success", "ending", "steps", "duration", "total_reward", "problem", "digest", "checks", "metrics")


def _lines(episode: Episode, dt: float | None) -> Iterator[str]:
    trajectory = episode._outcome.evidence.trajectory
    positions, forces = trajectory.positions, trajectory.contact_forces
    for step in range(episode.steps + 1):
        position = None if positions is None else positions[step].tolist()
        force = None if forces is None or not step else float(forces[step - 1])
        line = {
            "step": step,
            "time": None if dt is None else round(step * dt, 12),
            "position": position if position and all(map(math.isfinite, position)) else None,
            "max_contact_force": force if force is not None and math.isfinite(force) else None,
        }
        yield json.dumps(line) + "\n"
