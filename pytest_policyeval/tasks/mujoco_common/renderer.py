"""Renders pictures of an `MjData`."""

import copy
from collections.abc import Callable
from typing import Any

import mujoco
import numpy as np

from pytest_policyeval.arrays.trees import Array
from pytest_policyeval.base.errors import PolicyEvalError, choices

from .opengl import make_context


class Renderer:
    """Renders one model at one size.

    Args:
        model: the `MjModel`.
        width: the picture's width in pixels.
        height: the picture's height in pixels.
        backend: the name of an OpenGL backend.
        quick: whether to leave out shadows and reflections, which take most of the time on a CPU.
    """

    def __init__(self, model: Any, width: int, height: int, backend: str, *, quick: bool = False) -> None:
        sized = copy.copy(model)
        sized.vis.global_.offwidth, sized.vis.global_.offheight = width, height
        if quick:
            sized.vis.quality.offsamples = sized.vis.quality.shadowsize = 0
        self._gl = make_context(backend, width, height)
        self._context = mujoco.MjrContext(sized, mujoco.mjtFontScale.mjFONTSCALE_50)
        self._context.readDepthMap = mujoco.mjtDepthMap.mjDEPTH_ZEROFAR
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)
        self._scene = mujoco.MjvScene(model, max(10_000, 2 * model.ngeom))
        if quick:
            self._scene.flags[mujoco.mjtRndFlag.mjRND_SHADOW] = False
            self._scene.flags[mujoco.mjtRndFlag.mjRND_REFLECTION] = False
        self._viewport = mujoco.MjrRect(0, 0, width, height)
        self._options = mujoco.MjvOption()

    def picture(
        self, model: Any, data: Any, camera: Any, depth: bool = False, decorate: Callable[[Any], None] | None = None
    ) -> Array:
        """Return RGB bytes, or with `depth`, metres along the camera's axis. `decorate` may add to the `MjvScene`."""
        self._gl.make_current()
        mujoco.mjv_updateScene(model, data, self._options, None, camera, mujoco.mjtCatBit.mjCAT_ALL, self._scene)
        if decorate is not None:
            decorate(self._scene)
        # Drawing flat colours turns multisampling off, which would blend depths at edges.
        for flag in (mujoco.mjtRndFlag.mjRND_SEGMENT, mujoco.mjtRndFlag.mjRND_IDCOLOR):
            self._scene.flags[flag] = depth
        mujoco.mjr_render(self._viewport, self._scene, self._context)
        if depth:
            pixels = self._read_depth(model)
        else:
            pixels = self._read_colours()
        # OpenGL's rows run from the bottom up.
        return pixels[::-1]

    def _read_colours(self) -> Array:
        pixels = np.empty((self._viewport.height, self._viewport.width, 3), np.uint8)
        mujoco.mjr_readPixels(pixels, None, self._viewport, self._context)
        return pixels

    def _read_depth(self, model: Any) -> Array:
        buffer = np.empty((self._viewport.height, self._viewport.width), np.float32)
        mujoco.mjr_readPixels(None, buffer, self._viewport, self._context)
        near = model.stat.extent * model.vis.map.znear
        far = model.stat.extent * model.vis.map.zfar
        # The buffer runs from 1 at the near plane to 0 at the far one.
        span = buffer.astype(np.float64) * (far - near)
        if self._scene.camera[0].orthographic:
            metres = far - span
        else:
            metres = near * far / (near + span)
        return np.asarray(metres, np.float32)

    def close(self) -> None:
        """Free the OpenGL context."""
        self._gl.make_current()
        self._context.free()
        self._gl.free()


def named_camera(model: Any, key: str | int | None) -> Any:
    """Return one of the model's cameras, or MuJoCo's default view if `key` is None."""
    camera = mujoco.MjvCamera()
    mujoco.mjv_defaultFreeCamera(model, camera)
    if key is not None:
        names = [model.camera(index).name for index in range(model.ncam)]
        if key not in (*names, *range(model.ncam)):
            raise PolicyEvalError(f"the model has no camera {key!r}. It has: {choices(names)}.")
        camera.type = mujoco.mjtCamera.mjCAMERA_FIXED
        camera.fixedcamid = model.camera(key).id
    return camera
