"""Pictures of an MjData."""

import copy
from typing import Any

import mujoco
import numpy as np

from pytest_policyeval.arrays.trees import Array
from pytest_policyeval.base.errors import PolicyEvalError, choices

from .opengl import make_context


class Renderer:
    """For one model and one size. `quick` leaves out shadows and reflections, which take most of the time on a CPU."""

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
        for flag in (mujoco.mjtRndFlag.mjRND_SHADOW, mujoco.mjtRndFlag.mjRND_REFLECTION) if quick else ():
            self._scene.flags[flag] = False
        self._viewport = mujoco.MjrRect(0, 0, width, height)
        self._options = mujoco.MjvOption()

    def picture(self, model: Any, data: Any, camera: Any, depth: bool = False) -> Array:
        """RGB bytes, or metres along the camera's axis."""
        self._gl.make_current()
        mujoco.mjv_updateScene(model, data, self._options, None, camera, mujoco.mjtCatBit.mjCAT_ALL, self._scene)
        # Drawing flat colours turns multisampling off, which would blend depths at edges.
        for flag in (mujoco.mjtRndFlag.mjRND_SEGMENT, mujoco.mjtRndFlag.mjRND_IDCOLOR):
            self._scene.flags[flag] = depth
        mujoco.mjr_render(self._viewport, self._scene, self._context)
        size = (self._viewport.height, self._viewport.width)
        pixels = np.empty(size, np.float32) if depth else np.empty((*size, 3), np.uint8)
        mujoco.mjr_readPixels(None if depth else pixels, pixels if depth else None, self._viewport, self._context)
        if depth:
            # The buffer runs from 1 at the near plane to 0 at the far one.
            near, far = (model.stat.extent * plane for plane in (model.vis.map.znear, model.vis.map.zfar))
            span = pixels.astype(np.float64) * (far - near)
            pixels = (far - span if self._scene.camera[0].orthographic else near * far / (near + span)).astype(
                np.float32
            )
        return pixels[::-1]

    def close(self) -> None:
        self._gl.make_current()
        self._context.free()
        self._gl.free()


def named_camera(model: Any, key: str | int | None) -> Any:
    """One of the model's cameras, or with None, MuJoCo's default view."""
    camera = mujoco.MjvCamera()
    mujoco.mjv_defaultFreeCamera(model, camera)
    if key is not None:
        names = [model.camera(index).name for index in range(model.ncam)]
        if key not in (*names, *range(model.ncam)):
            raise PolicyEvalError(f"the model has no camera {key!r}. It has: {choices(names)}.")
        camera.type, camera.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, model.camera(key).id
    return camera
