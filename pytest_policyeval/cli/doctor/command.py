"""`policyeval doctor` prints versions, the OpenGL backend and devices, and checks the warp engine on a GPU."""

import argparse
import platform
from collections.abc import Iterator
from importlib.util import find_spec

from pytest_policyeval.base.errors import PolicyEvalError, import_extra
from pytest_policyeval.base.formatting import counted
from pytest_policyeval.base.libraries import EPISODE_LIBRARIES, versions_of
from pytest_policyeval.cli.output import write_output
from pytest_policyeval.tasks.mujoco_common.opengl import working_backend

_GIB = 2**30
_GPU_BATCH = 4_096


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add nothing: the subcommand has no arguments."""


def main(arguments: argparse.Namespace) -> int:
    """Print what was found. Return 1 if there is a GPU and the warp engine fails on it."""
    import torch

    _show("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    for name, version in versions_of(("pytest", *EPISODE_LIBRARIES, "onnxruntime-gpu")).items():
        _show(name, version)
    _show("OpenGL", _opengl())
    for name, found in _devices():
        _show(name, found)
    if not torch.cuda.is_available():
        _show("warp engine", "not checked, as torch finds no GPU")
        return 0
    if find_spec("mujoco_warp") is None:
        _show("warp engine", "not checked. Install pytest-policyeval with its [warp] extra.")
        return 0
    return check_warp("cuda", _GPU_BATCH)


def check_warp(device: str, batch: int) -> int:
    """Print how the warp engine compares with the CPU engine, and return the exit code."""
    from .engines import TOLERANCE, compare_engines

    _show("warp engine", f"checking on {device}. The first time, compiling its kernels takes minutes.")
    try:
        found = compare_engines(device, batch)
    except PolicyEvalError as error:
        _show("warp engine", f"FAILED: {error}")
        return 1
    _show("speed, CPU engine", f"{found.cpu_speed:,.0f} steps a second")
    _show("speed, warp engine", f"{found.warp_speed:,.0f} steps a second, in a batch of {batch:,}")
    gap = f"positions differ by at most {found.largest_gap:.1g} in {found.episodes} episodes"
    if found.largest_gap <= TOLERANCE:
        _show("warp engine", f"agrees with the CPU engine: {gap}")
        return 0
    _show("warp engine", f"FAILED: {gap}, and {TOLERANCE:g} is allowed. Do not use it on this machine.")
    return 1


def _show(name: str, text: str) -> None:
    write_output(f"{name:<20}{text}\n")


def _opengl() -> str:
    try:
        return working_backend()
    except PolicyEvalError as error:
        return f"{error} Until then, recordings have no camera frames."


def _devices() -> Iterator[tuple[str, str]]:
    import torch

    from pytest_policyeval.rollout.job import available_cores

    yield "cpu", counted(available_cores(), "core")
    if torch.version.cuda is None:
        yield "CUDA", "this build of torch has none"
    elif not torch.cuda.is_available():
        yield "CUDA", f"torch is built for {torch.version.cuda}, and finds no GPU that the driver can run it on"
    else:
        yield "CUDA", f"torch is built for {torch.version.cuda}"
        for card in range(torch.cuda.device_count()):
            properties = torch.cuda.get_device_properties(card)
            yield f"cuda:{card}", f"{properties.name}, {properties.total_memory / _GIB:.0f} GiB"
    if find_spec("mujoco_warp") is not None:
        from pytest_policyeval.tasks.mujoco.warp.driver import cuda_versions
        from pytest_policyeval.tasks.mujoco.warp.runtime import start_warp

        start_warp()
        yield "Warp", cuda_versions()
    if find_spec("onnxruntime") is not None:
        yield "ONNX Runtime", ", ".join(import_extra("onnxruntime", "onnx").get_available_providers())
