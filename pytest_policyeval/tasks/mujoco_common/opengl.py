"""Finds an OpenGL backend that works. Run as a program, it tries the backend that it is given."""

import functools
import os
import subprocess
import sys
from importlib import import_module
from typing import Any

from pytest_policyeval.base.errors import PolicyEvalError

_PROBE_SECONDS = 30
_BY_PLATFORM = {"linux": ("egl", "osmesa", "glfw"), "darwin": ("cgl", "glfw")}


@functools.cache
def working_backend() -> str:
    """Return the name of the first backend that works on this machine."""
    candidates = _candidates()
    for backend in candidates:
        if _works(backend):
            return backend
    raise PolicyEvalError(
        f"no OpenGL backend works here (tried {', '.join(candidates)}). On Debian or Ubuntu, install libosmesa6."
    )


def _candidates() -> tuple[str, ...]:
    asked = os.environ.get("MUJOCO_GL") or os.environ.get("PYOPENGL_PLATFORM", "")
    asked = asked.lower().strip()
    if asked in ("disable", "disabled", "off", "false", "0"):
        raise PolicyEvalError(f"OpenGL is switched off by MUJOCO_GL={asked}. Unset it.")
    if asked in ("egl", "osmesa", "glfw", "cgl"):
        return (asked,)
    return _BY_PLATFORM.get(sys.platform, ("glfw",))


def _works(backend: str) -> bool:
    """Try the backend in a child process, because one that does not work may crash or hang."""
    command = [sys.executable, "-P", "-m", __name__, backend]
    try:
        result = subprocess.run(command, capture_output=True, timeout=_PROBE_SECONDS, check=False)
    except subprocess.TimeoutExpired:
        return False
    return result.returncode == 0


def make_context(backend: str, width: int, height: int) -> Any:
    """Return a current context of `backend`, whatever MUJOCO_GL was when MuJoCo was imported."""
    context = import_module(f"mujoco.{backend}").GLContext(width, height)
    context.make_current()
    return context


if __name__ == "__main__":
    import mujoco

    _context = make_context(sys.argv[1], 8, 8)
    mujoco.MjrContext(mujoco.MjModel.from_xml_string("<mujoco/>"), mujoco.mjtFontScale.mjFONTSCALE_50).free()
    _context.free()
