"""Camera frames, made in a child process: a graphics driver that crashes or hangs costs only the video."""

import math
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pytest_policyeval.base.errors import PolicyEvalError, import_extra
from pytest_policyeval.recording.capture import Capture, spread
from pytest_policyeval.rollout.job import Job
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.tasks.gymnasium.task import GymTask
from pytest_policyeval.tasks.mujoco_common.opengl import working_backend

from .subprocess_main import ActionReplay, PoseReplay

_MOST_FRAMES = 150
_FRAMES_A_SECOND = 25
_SECONDS_FOR_EACH = 60


class Video(NamedTuple):
    frames: Sequence[tuple[int, bytes]] = ()
    mp4: bytes | None = None
    # Why there are no frames.
    missing: str | None = None


def film(job: Job, takes: Sequence[tuple[EpisodeResult, Capture]], seconds: float) -> Iterator[Video]:
    """A film for each take, read from disk one at a time."""
    with tempfile.TemporaryDirectory(prefix="policyeval-") as name:
        folder = Path(name)
        try:
            for index, (row, tape) in enumerate(takes):
                (folder / f"{index}.scene").write_bytes(_scene(job, row, tape, seconds))
            missing = _run_studio(folder, len(takes))
        except PolicyEvalError as error:
            missing = str(error)
        for index in range(len(takes)):
            made = folder / f"{index}.film"
            yield Video(*pickle.loads(made.read_bytes())) if made.exists() else Video(missing=missing)


def _scene(job: Job, row: EpisodeResult, tape: Capture, seconds: float) -> bytes:
    shown = spread(len(tape.steps), min(_MOST_FRAMES, max(math.ceil(row.steps * seconds * _FRAMES_A_SECOND) + 1, 2)))
    steps = [tape.steps[index] for index in shown]
    if tape.model is not None:
        return pickle.dumps(PoseReplay(steps, seconds, tape.model, [tape.poses[i] for i in shown], working_backend()))
    if not isinstance(job.task, GymTask):
        raise PolicyEvalError("the task has neither a MuJoCo model nor an rgb_array to show.")
    scene = ActionReplay(
        steps, seconds, job.task, job.plan.split, row.seed, tape.script, tape.observations[-1], row.problem
    )
    try:
        return bytes(import_extra("cloudpickle", "gymnasium").dumps(scene))
    except (TypeError, pickle.PicklingError) as error:
        raise PolicyEvalError(f"the task cannot be sent to the process that films it ({error}).") from None


def _run_studio(folder: Path, count: int) -> str:
    """Why any film that is not there afterwards is missing."""
    # The user's modules must be importable there too, and pygame must not look for a screen.
    variables = {"SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy", **os.environ}
    variables["PYTHONPATH"] = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    command = [
        sys.executable,
        "-P",
        "-c",
        "from pytest_policyeval.recording.video.subprocess_main import main; main()",
        str(folder),
        str(count),
    ]
    try:
        done = subprocess.run(
            command, env=variables, capture_output=True, timeout=count * _SECONDS_FOR_EACH, check=False
        )
    except subprocess.TimeoutExpired:
        return f"filming took more than {_SECONDS_FOR_EACH} s for each episode, and was stopped."
    if done.returncode < 0:
        return f"filming crashed with {signal.Signals(-done.returncode).name}."
    return "filming failed: " + (done.stderr.decode(errors="replace").strip().splitlines() or ["no reason given"])[-1]
