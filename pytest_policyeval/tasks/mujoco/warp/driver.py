"""Explains why Warp or torch cannot use a GPU. Call these functions once Warp has started."""

import torch
import warp as wp

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.schema.setup import Notice

from .unsupported import USE_THE_CPU

# The solver's loop is a conditional node of a graph.
_LEAST_CUDA = (12, 4)
# The first series of drivers for a version of CUDA.
_DRIVER_SERIES = {_LEAST_CUDA: "R550", (13, 0): "R580"}


def refuse_unusable_gpu(device: torch.device) -> None:
    """Raise unless Warp can capture graphs on a GPU that torch finds."""
    driver, toolkit = wp.get_cuda_driver_version(), wp.get_cuda_toolkit_version()
    if toolkit is None:
        raise PolicyEvalError(f"this build of Warp has no CUDA. Install warp-lang from PyPI, or {USE_THE_CPU}.")
    needed = max(_LEAST_CUDA, (toolkit[0], 0))
    if driver is not None and driver < needed:
        cure = "Update the driver"
        if needed in _DRIVER_SERIES:
            cure += f" to {_DRIVER_SERIES[needed]} or later"
        if driver >= _LEAST_CUDA:
            cure += f", or install the +cu{driver[0]} wheel of warp-lang from its GitHub releases"
        raise PolicyEvalError(
            f"the NVIDIA driver is for CUDA {_dotted(driver)}, and the warp engine needs {_dotted(needed)} or later "
            f"with this build of Warp. {cure}."
        )
    if device.index >= wp.get_cuda_device_count():
        raise PolicyEvalError(f"torch finds the device {device}, but Warp does not. Update the NVIDIA driver.")
    if not wp.is_mempool_enabled(str(device)):
        raise PolicyEvalError(
            f"the warp engine captures physics in CUDA graphs, which takes memory pools, and {device} has none. "
            f"Use a whole GPU and not a virtual one, or {USE_THE_CPU}."
        )


def unused_gpu_notice() -> Notice | None:
    """Return a notice if the machine has a driver for a GPU, and torch cannot use it."""
    driver = wp.get_cuda_driver_version()
    if driver is None or torch.cuda.is_available():
        return None
    build = "has no CUDA"
    if torch.version.cuda is not None:
        build = f"is for CUDA {torch.version.cuda}"
    return Notice(
        "unused GPU",
        f"The physics ran on Warp's CPU device, which is slow. The NVIDIA driver is for CUDA {_dotted(driver)}, and "
        f"this build of torch {build}. Install a build that the driver can run, or give --policy-device=cpu.",
    )


def cuda_versions() -> str:
    """Describe the CUDA versions of Warp's build and of the driver."""
    driver, toolkit = wp.get_cuda_driver_version(), wp.get_cuda_toolkit_version()
    if toolkit is None:
        return "built without CUDA"
    if driver is None:
        return f"built for CUDA {_dotted(toolkit)}, and finds no NVIDIA driver"
    return f"built for CUDA {_dotted(toolkit)}, and the driver is for {_dotted(driver)}"


def _dotted(version: tuple[int, int]) -> str:
    return f"{version[0]}.{version[1]}"
