"""Finding an OpenGL backend that works here. Run as a program, it tries the one that it is given."""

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
    """Each is tried in a child process, because one that does not work may crash or hang."""
    asked = (os.environ.get("MUJOCO_GL") or os.environ.get("PYOPENGL_PLATFORM", "")).lower().strip()
    if asked in ("disable", "disabled", "off", "false", "0"):
        raise PolicyEvalError(f"OpenGL is switched off by MUJOCO_GL={asked}. Unset it.")
    candidates = (asked,) if asked in ("egl", "osmesa", "glfw", "cgl") else _BY_PLATFORM.get(sys.platform, ("glfw",))
    for backend in candidates:
        try:
            command = [sys.executable, "-P", "-m", __name__, backend]
            if subprocess.run(command, capture_output=True, timeout=_PROBE_SECONDS, check=False).returncode == 0:
                return backend
        except subprocess.TimeoutExpired:
            continue
    raise PolicyEvalError(
        f"no OpenGL backend works here (tried {', '.join(candidates)}). On Debian or Ubuntu, install libosmesa6."
    )


def make_context(backend: str, width: int, height: int) -> Any:
    """Whatever MUJOCO_GL was when MuJoCo was imported."""
    context = import_module(f"mujoco.{backend}").GLContext(width, height)
    context.make_current()
    return context


if __name__ == "__main__":
    import mujoco

    _context = make_context(sys.argv[1], 8, 8)
    mujoco.MjrContext(mujoco.MjModel.from_xml_string("<mujoco/>"), mujoco.mjtFontScale.mjFONTSCALE_50).free()
    _context.free()
