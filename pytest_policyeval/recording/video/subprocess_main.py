"""The child process that films. It reads N.scene files from a folder, and writes an N.film for each."""

import io
import pickle
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from fractions import Fraction
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import mujoco
import numpy as np
from PIL import Image

from pytest_policyeval.arrays.trees import Array, Tree, columns, stack
from pytest_policyeval.base.atomic_write import replacing
from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.tasks.mujoco_common.health import no_log_file
from pytest_policyeval.tasks.mujoco_common.poses import apply_pose
from pytest_policyeval.tasks.mujoco_common.renderer import Renderer, named_camera

_SIZE = (480, 320)
_JPEG_QUALITY = 72


class PoseReplay(NamedTuple):
    steps: Sequence[int]
    step_seconds: float
    model: Any
    poses: Sequence[Array]
    backend: str

    def pictures(self) -> Iterator[Array]:
        """From the model's first camera that is not a robot's own eye, or a view that follows the moving bodies."""
        model, data = self.model, mujoco.MjData(self.model)
        moving = model.body_weldid > 0
        outside = np.flatnonzero(
            (model.cam_mode != int(mujoco.mjtCamLight.mjCAMLIGHT_FIXED)) | ~moving[model.cam_bodyid]
        )
        camera = named_camera(model, int(outside[0]) if len(outside) else None)
        with closing(Renderer(model, *_SIZE, self.backend, quick=True)) as renderer:
            for pose in self.poses:
                apply_pose(model, data, pose)
                if not len(outside) and moving.any():
                    away = data.xpos[moving].mean(axis=0) - camera.lookat
                    camera.lookat += away * max(0, 1 - 0.25 * camera.distance / max(np.linalg.norm(away), 1e-9))
                yield renderer.picture(model, data, camera)


class ActionReplay(NamedTuple):
    steps: Sequence[int]
    step_seconds: float
    task: Any
    split: str | None
    seed: int
    script: Sequence[tuple[Tree, ...]]
    last_observation: Array
    problem: str | None

    def pictures(self) -> Iterator[Array]:
        from pytest_policyeval.arrays.seeding import seed_globals
        from pytest_policyeval.tasks.gymnasium.episode import GymEpisode, env_arguments, make_env
        from pytest_policyeval.tasks.gymnasium.task import gym_options

        seed_globals(self.seed)
        with closing(make_env(env_arguments(gym_options(self.task), self.split))) as env:
            if "rgb_array" not in env.metadata.get("render_modes", ()):
                raise PolicyEvalError("the environment has neither a MuJoCo model nor the render mode rgb_array.")
            env.unwrapped.render_mode = "rgb_array"
            episode = GymEpisode(gym_options(self.task), env, self.seed, len(self.script))
            for step in range(len(self.script) + 1):
                if step:
                    action, *disturbance = self.script[step - 1]
                    if disturbance:
                        episode.disturb(*disturbance)
                    episode.step(action)
                if step in self.steps:
                    yield np.asarray(env.unwrapped.render())
        if not (
            self.problem or np.array_equal(columns(stack([episode.observation]), None)[1][0], self.last_observation)
        ):
            raise PolicyEvalError("the same actions took the environment elsewhere when it was filmed.")


def _film(scene: PoseReplay | ActionReplay) -> tuple[list[tuple[int, bytes]], bytes | None]:
    frames = []
    for step, pixels in zip(scene.steps, scene.pictures(), strict=True):
        picture, file = Image.fromarray(pixels).convert("RGB"), io.BytesIO()
        picture.thumbnail((_SIZE[0], _SIZE[0]))
        picture.save(file, "JPEG", quality=_JPEG_QUALITY)
        frames.append((step, file.getvalue()))
    mp4 = None
    with suppress(ModuleNotFoundError):
        mp4 = _mp4(import_module("av"), frames, scene.step_seconds)
    return frames, mp4


def _mp4(av: Any, frames: Sequence[tuple[int, bytes]], step_seconds: float) -> bytes:
    """At the speed of the simulation."""
    duration = frames[-1][0] * step_seconds
    rate = Fraction((len(frames) - 1) / duration).limit_denominator(1000) if duration else Fraction(1)
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=max(rate, Fraction(1, 10)), options={"preset": "veryfast"})
        # H.264 takes only even sizes.
        stream.width, stream.height = (max(2, side - side % 2) for side in Image.open(io.BytesIO(frames[0][1])).size)
        stream.pix_fmt = "yuv420p"
        for _, jpeg in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(Image.open(io.BytesIO(jpeg)))))
        container.mux(stream.encode())
    return file.getvalue()


def main() -> None:
    folder = Path(sys.argv[1])
    for index in range(int(sys.argv[2])):
        try:
            with no_log_file():
                made: tuple[Any, ...] = _film(pickle.loads((folder / f"{index}.scene").read_bytes()))
        except Exception as error:
            made = ((), None, str(error) if isinstance(error, PolicyEvalError) else f"filming failed with {error!r}")
        with replacing(folder / f"{index}.film", durable=False) as draft:
            draft.write_bytes(pickle.dumps(made))
