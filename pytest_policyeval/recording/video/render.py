"""This module has a child process render the videos.

A graphics driver that crashes or hangs then costs only the video.
"""

import math
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from pytest_policyeval.base.errors import PolicyEvalError, import_extra
from pytest_policyeval.recording.capture import CapturedEpisode, evenly_spaced
from pytest_policyeval.rollout.job import Job
from pytest_policyeval.tasks.conditions.batch import BatchConditions
from pytest_policyeval.tasks.gymnasium.task import GymTask
from pytest_policyeval.tasks.mujoco_common.opengl import working_backend

from .subprocess_main import ActionReplay, PoseReplay, Video, replay_path, video_path

_MAX_FRAMES = 150
_BRIEF_FRAMES = 30
_FRAMES_PER_SECOND = 25
_TIMEOUT_SECONDS_PER_EPISODE = 60
_FINDING_BACKEND = threading.Lock()


class Rendering:
    """A rendering runs in the background, while the worker replays other episodes.

    Args:
        job: The job that ran the episodes.
        episodes: The episodes to render.
        step_seconds: The duration of a step, in seconds.
        brief: Whether to take few frames of an episode that also has a 3D scene.
    """

    def __init__(self, job: Job, episodes: Sequence[CapturedEpisode], step_seconds: float, *, brief: bool) -> None:
        self._count = len(episodes)
        self._temporary = tempfile.TemporaryDirectory(prefix="policyeval-", ignore_cleanup_errors=True)
        self._folder = Path(self._temporary.name)
        self._why_missing = "rendering failed: no reason given"
        self._thread: threading.Thread | None = None
        try:
            for index, episode in enumerate(episodes):
                replay_path(self._folder, index).write_bytes(_pickled_replay(job, episode, step_seconds, brief))
        except PolicyEvalError as error:
            self._why_missing = str(error)
            return
        needs_opengl = any(episode.capture.model is not None for episode in episodes)
        self._thread = threading.Thread(target=self._render, args=(needs_opengl,), daemon=True)
        self._thread.start()

    def _render(self, needs_opengl: bool) -> None:
        try:
            with _FINDING_BACKEND:
                backend = working_backend() if needs_opengl else ""
            self._why_missing = _run_child(self._folder, self._count, backend)
        except (PolicyEvalError, OSError) as error:
            self._why_missing = str(error)

    def videos(self) -> Iterator[Video]:
        """Wait, and yield a video for each episode. They are read from disk one at a time, to save memory."""
        with self._temporary:
            if self._thread is not None:
                self._thread.join()
            for index in range(self._count):
                path = video_path(self._folder, index)
                if path.exists():
                    yield pickle.loads(path.read_bytes())
                else:
                    yield Video(why_missing=self._why_missing)


def _pickled_replay(job: Job, episode: CapturedEpisode, step_seconds: float, brief: bool) -> bytes:
    """Return what the child process needs to render one episode."""
    row, capture = episode
    real_time_frames = math.ceil(row.steps * step_seconds * _FRAMES_PER_SECOND) + 1
    frame_count = min(_MAX_FRAMES, max(real_time_frames, 2))
    if brief and capture.model is not None:
        frame_count = min(frame_count, _BRIEF_FRAMES)
    shown = evenly_spaced(len(capture.steps), frame_count)
    steps = [capture.steps[index] for index in shown]
    if capture.model is not None:
        poses = [capture.poses[index] for index in shown]
        return pickle.dumps(PoseReplay(steps, step_seconds, capture.model, poses, capture.pushes))
    if not isinstance(job.task, GymTask):
        raise PolicyEvalError("the task has neither a MuJoCo model nor an rgb_array to show.")
    values = {name: [value] for name, value in row.conditions.items()}
    replay = ActionReplay(
        steps=steps,
        step_seconds=step_seconds,
        task=job.task,
        split=job.plan.split,
        seed=row.seed,
        number=row.number,
        conditions=BatchConditions(job.plan.conditions, values, [row.seed]),
        step_inputs=capture.step_inputs,
        last_observation=capture.observations[-1],
        problem=row.problem,
    )
    try:
        return bytes(import_extra("cloudpickle", "gymnasium").dumps(replay))
    except (TypeError, pickle.PicklingError) as error:
        raise PolicyEvalError(f"the task cannot be sent to the process that renders it ({error}).") from None


def _run_child(folder: Path, count: int, backend: str) -> str:
    """Run the child process, and return the explanation for any video that it did not write."""
    # pygame must not look for a screen, and the user's modules must be importable there too.
    variables = {"SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy", **os.environ}
    variables["PYTHONPATH"] = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    code = "from pytest_policyeval.recording.video.subprocess_main import main; main()"
    command = [sys.executable, "-P", "-c", code, str(folder), str(count), backend]
    timeout = count * _TIMEOUT_SECONDS_PER_EPISODE
    try:
        child = subprocess.run(command, env=variables, capture_output=True, timeout=timeout, check=False)
    except subprocess.TimeoutExpired:
        return f"rendering took more than {_TIMEOUT_SECONDS_PER_EPISODE} s for each episode, and was stopped."
    if child.returncode < 0:
        return f"rendering crashed with {signal.Signals(-child.returncode).name}."
    errors = child.stderr.decode(errors="replace").strip().splitlines()
    if not errors:
        return "rendering failed: no reason given"
    return f"rendering failed: {errors[-1]}"
