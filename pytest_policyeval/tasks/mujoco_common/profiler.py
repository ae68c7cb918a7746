"""Turns off MuJoCo's profiler, which its Python bindings turn on.

It reads the clock around each stage of each physics step. On a small model that is a large part
of the step, and it changes nothing but `MjData.timer`.
"""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def no_profiler() -> Iterator[None]:
    """Run a block without the bindings' timer. One that the user has installed stays."""
    mujoco = sys.modules.get("mujoco")
    # Windows does not find a library's variables through the module that links it.
    if mujoco is None or mujoco.get_mjcb_time() is not None or sys.platform == "win32":
        yield
        return
    # set_mjcb_time(None) installs the bindings' timer again, so the C variable is cleared directly.
    timer = ctypes.c_void_p.in_dll(ctypes.CDLL(mujoco._structs.__file__), "mjcb_time")
    installed = timer.value
    timer.value = None
    try:
        yield
    finally:
        if timer.value is None:
            timer.value = installed
