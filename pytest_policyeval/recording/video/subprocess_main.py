"""This module is the child process that renders videos.

It reads pickled replays from a folder, and writes a pickled `Video` for each.
"""

import io
import pickle
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from fractions import Fraction
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import mujoco
import numpy as np
from PIL import Image

from pytest_policyeval.arrays.trees import Array, Tree, columns, stack
from pytest_policyeval.base.atomic_write import replacing
from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.recording.arrows import RGBA, PlacedArrow, PushArrow, arrows_by_frame
from pytest_policyeval.recording.shapes import first_outside_camera
from pytest_policyeval.tasks.conditions.batch import BatchConditions
from pytest_policyeval.tasks.mujoco_common.health import no_log_file
from pytest_policyeval.tasks.mujoco_common.poses import apply_pose
from pytest_policyeval.tasks.mujoco_common.renderer import Renderer, named_camera

# These are in pixels.
_WIDTH = 480
_HEIGHT = 320
_JPEG_QUALITY = 72
# A following camera lets the robot get this share of its distance away from the centre.
_FOLLOW_SLACK = 0.25


class Video(NamedTuple):
    """A video holds an episode's frames, or the reason why it has none.

    Attributes:
        frames: The frames, as (step, JPEG).
        mp4: The frames as an MP4 file, where PyAV is installed.
        why_missing: Why there are no frames, if there are none.
    """

    frames: Sequence[tuple[int, bytes]] = ()
    mp4: bytes | None = None
    why_missing: str | None = None


class PoseReplay(NamedTuple):
    """A pose replay renders a MuJoCo model in the pose that it had at each of `steps`."""

    steps: Sequence[int]
    step_seconds: float
    model: Any
    poses: Sequence[Array]
    pushes: Sequence[PushArrow]

    def pictures(self, backend: str) -> Iterator[Array]:
        """Yield an RGB picture for each pose.

        The view is that of the model's first camera that is not fixed to the robot. Without such a
        camera, it follows the moving bodies.
        """
        model = self.model
        data = mujoco.MjData(model)
        moving = model.body_weldid > 0
        camera_id = first_outside_camera(model)
        camera = named_camera(model, camera_id)
        follows = camera_id is None and moving.any()
        with closing(Renderer(model, _WIDTH, _HEIGHT, backend, quick=True)) as renderer:
            for pose, pushes in zip(self.poses, arrows_by_frame(self.pushes, self.steps), strict=True):
                apply_pose(model, data, pose)
                if follows:
                    _follow(camera, data.xpos[moving].mean(axis=0))
                arrows = [push.placed(model, data) for push in pushes]
                yield renderer.picture(model, data, camera, decorate=partial(_draw_arrows, arrows))


def _draw_arrows(arrows: Sequence[PlacedArrow], scene: Any) -> None:
    kind = mujoco.mjtGeom.mjGEOM_ARROW
    for arrow in arrows:
        geom = scene.geoms[scene.ngeom]
        scene.ngeom += 1
        mujoco.mjv_initGeom(geom, kind, np.zeros(3), np.zeros(3), np.eye(3).ravel(), np.array(RGBA, np.float32))
        # MuJoCo draws an arrow over half of the distance that it is given.
        mujoco.mjv_connector(geom, kind, arrow.radius, arrow.tail, arrow.tail + 2 * arrow.length * arrow.direction)
        # It must show in the dark too.
        geom.emission = 0.5


def _follow(camera: Any, target: Array) -> None:
    """Move the camera just far enough to keep the target near the centre of the view."""
    offset = target - camera.lookat
    slack = _FOLLOW_SLACK * camera.distance
    camera.lookat += offset * max(0, 1 - slack / max(np.linalg.norm(offset), 1e-9))


class ActionReplay(NamedTuple):
    """An action replay renders a Gymnasium environment at each of `steps`, by running it again."""

    steps: Sequence[int]
    step_seconds: float
    task: Any
    split: str | None
    seed: int
    number: int
    conditions: BatchConditions
    step_inputs: Sequence[tuple[Tree, ...]]
    last_observation: Array
    problem: str | None

    def pictures(self) -> Iterator[Array]:
        """Yield an RGB picture for each of `steps`, and check that the episode ended as before."""
        from pytest_policyeval.tasks.gymnasium.environments import EnvMaker
        from pytest_policyeval.tasks.gymnasium.episode import GymEpisode
        from pytest_policyeval.tasks.gymnasium.start import EpisodeId
        from pytest_policyeval.tasks.gymnasium.task import gym_options

        options = gym_options(self.task)
        with closing(EnvMaker(options, self.split).make(self.seed)) as env:
            metadata = getattr(env.env, "metadata", None) or {}
            if "rgb_array" not in metadata.get("render_modes", ()):
                raise PolicyEvalError("the environment has neither a MuJoCo model nor the render mode rgb_array.")
            env.core.render_mode = "rgb_array"
            episode = GymEpisode(
                options, env, EpisodeId(self.seed, self.number, self.conditions), len(self.step_inputs)
            )
            if 0 in self.steps:
                yield np.asarray(env.core.render())
            for step, (action, *disturbance) in enumerate(self.step_inputs, 1):
                if disturbance:
                    episode.disturb(*disturbance)
                episode.step(action)
                if step in self.steps:
                    yield np.asarray(env.core.render())
        if self.problem:
            return
        _, observations = columns(stack([episode.observation]), None)
        if not np.array_equal(observations[0], self.last_observation):
            raise PolicyEvalError("the same actions took the environment elsewhere when it was rendered.")


def _render(replay: PoseReplay | ActionReplay, backend: str) -> Video:
    pictures = replay.pictures(backend) if isinstance(replay, PoseReplay) else replay.pictures()
    frames = [(step, _jpeg(pixels)) for step, pixels in zip(replay.steps, pictures, strict=True)]
    mp4 = None
    with suppress(ModuleNotFoundError):
        mp4 = _mp4(import_module("av"), frames, replay.step_seconds)
    return Video(frames, mp4)


def _jpeg(pixels: Array) -> bytes:
    picture = Image.fromarray(pixels).convert("RGB")
    picture.thumbnail((_WIDTH, _WIDTH))
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=_JPEG_QUALITY)
    return file.getvalue()


def _mp4(av: Any, frames: Sequence[tuple[int, bytes]], step_seconds: float) -> bytes:
    """Encode the frames so that they play at the speed of the simulation."""
    _, first_jpeg = frames[0]
    last_step, _ = frames[-1]
    width, height = Image.open(io.BytesIO(first_jpeg)).size
    rate = _frame_rate(len(frames), last_step * step_seconds)
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=rate, options={"preset": "veryfast"})
        # H.264 takes only even sizes.
        stream.width = max(2, width - width % 2)
        stream.height = max(2, height - height % 2)
        stream.pix_fmt = "yuv420p"
        for _, jpeg in frames:
            frame = av.VideoFrame.from_image(Image.open(io.BytesIO(jpeg)))
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


def _frame_rate(frame_count: int, seconds: float) -> Fraction:
    """Return the frames per second, which are at least 0.1."""
    if not seconds:
        return Fraction(1)
    rate = Fraction((frame_count - 1) / seconds).limit_denominator(1000)
    return max(rate, Fraction(1, 10))


def replay_path(folder: Path, index: int) -> Path:
    """Return the file in which the parent process leaves a replay."""
    return folder / f"{index}.replay"


def video_path(folder: Path, index: int) -> Path:
    """Return the file in which the child process leaves that replay's video."""
    return folder / f"{index}.video"


def main() -> None:
    """Render the replays. The arguments are their folder, their number and any OpenGL backend."""
    folder = Path(sys.argv[1])
    for index in range(int(sys.argv[2])):
        try:
            with no_log_file():
                video = _render(pickle.loads(replay_path(folder, index).read_bytes()), sys.argv[3])
        except PolicyEvalError as error:
            video = Video(why_missing=str(error))
        except Exception as error:
            video = Video(why_missing=f"rendering failed with {error!r}")
        with replacing(video_path(folder, index), durable=False) as draft:
            draft.write_bytes(pickle.dumps(video))
