"""Gives the memory of a closed model back to the system."""

import ctypes
import gc
import platform


def release_memory() -> None:
    # A model's objects refer to each other, and Python may otherwise keep dozens before it frees any.
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        # Small objects that outlive a model split the blocks that it leaves, so the next model does not fit in them.
        ctypes.CDLL(None).malloc_trim(0)
