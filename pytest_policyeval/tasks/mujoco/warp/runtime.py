"""Warp itself: starting it quietly on a torch device, and running work there as captured graphs."""

import gc
import os
import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import warp as wp

from pytest_policyeval.arrays.devices import choose_device, cuda_index
from pytest_policyeval.base.errors import PolicyEvalError


def open_device(asked: str | None) -> torch.device:
    device = torch.device(choose_device(asked))
    if device.type not in ("cpu", "cuda"):
        raise PolicyEvalError(f"the warp engine runs on cuda or cpu, not on the device {asked!r}.")
    device = torch.device("cuda", cuda_index(str(device))) if device.type == "cuda" else torch.device("cpu")
    with _quiet(), _no_native_errors():
        wp.init()
    if device.type == "cpu":
        return device
    if device.index >= wp.get_cuda_device_count():
        raise PolicyEvalError(f"torch finds the device {device}, but Warp does not. Update the NVIDIA driver.")
    if not (wp.is_conditional_graph_supported() and wp.is_mempool_enabled(str(device))):
        raise PolicyEvalError(
            "the warp engine captures physics in CUDA graphs, which takes memory pools and a driver for CUDA 12.4 or "
            "later. Update the NVIDIA driver, or leave out --policy-engine."
        )
    return device


@contextmanager
def building_on(device: torch.device) -> Iterator[None]:
    """For allocating and capturing. It waits for the device, so it is no part of an ordinary step."""
    with _quiet(), wp.ScopedDevice(str(device)):
        wp.synchronize_device()
        yield
        wp.synchronize_device()


class Graphs:
    """Each piece of work is captured on its first run, and replayed from then on. Warp's CPU device does so too."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._graphs: dict[Hashable, Any] = {}
        self._stream = wp.stream_to_torch(str(device)) if device.type == "cuda" else None

    def run(self, name: Hashable, work: Callable[[], object]) -> None:
        if name not in self._graphs:
            with building_on(self._device), _no_collection(), wp.ScopedCapture() as capture:
                work()
            self._graphs[name] = capture.graph
        if self._stream is None:
            wp.capture_launch(self._graphs[name])
            return
        # Warp and torch each have a stream. These waits are the device's, and the host goes on.
        torch_stream = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(torch_stream)
        wp.capture_launch(self._graphs[name])
        torch_stream.wait_stream(self._stream)

    def forget(self) -> None:
        """A graph holds the addresses of its arrays, so it cannot outlive one's replacement."""
        self._graphs.clear()


@contextmanager
def _quiet() -> Iterator[None]:
    """Warp greets, and reports each kernel that it loads. Its warnings stay, and so does a log level for debugging."""
    level = wp.config.log_level
    wp.config.log_level = wp.LOG_WARNING if level == wp.LOG_INFO else level
    try:
        yield
    finally:
        wp.config.log_level = level


@contextmanager
def _no_native_errors() -> Iterator[None]:
    """With no NVIDIA driver, Warp's native library says so on standard error, whatever the log level."""
    sys.stderr.flush()
    saved = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


@contextmanager
def _no_collection() -> Iterator[None]:
    """Freeing someone else's array or graph in the middle of a capture would spoil it."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
