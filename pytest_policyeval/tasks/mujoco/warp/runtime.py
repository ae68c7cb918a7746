"""Starts Warp quietly on a torch device, and runs work there as captured graphs."""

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
    """Start Warp, and return the device to use after checking that Warp can run on it."""
    device = torch.device(choose_device(asked))
    if device.type not in ("cpu", "cuda"):
        raise PolicyEvalError(f"the warp engine runs on cuda or cpu, not on the device {asked!r}.")
    if device.type == "cuda":
        device = torch.device("cuda", cuda_index(str(device)))
    else:
        device = torch.device("cpu")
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
    """Select the device for allocating and capturing.

    This waits for it, so ordinary steps avoid it.
    """
    with _quiet(), wp.ScopedDevice(str(device)):
        wp.synchronize_device()
        yield
        wp.synchronize_device()


class Graphs:
    """Captures each piece of work on its first run, and replays it afterwards.

    It works on the CPU too.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._graphs: dict[Hashable, Any] = {}
        self._stream = None
        if device.type == "cuda":
            self._stream = wp.stream_to_torch(str(device))

    def run(self, name: Hashable, work: Callable[[], object]) -> None:
        """Launch the graph called `name`, after capturing it from `work` if it is new."""
        if name not in self._graphs:
            with building_on(self._device), _no_garbage_collection(), wp.ScopedCapture() as capture:
                work()
            self._graphs[name] = capture.graph
        if self._stream is None:
            wp.capture_launch(self._graphs[name])
            return
        # Warp and torch each have a stream. Only the device waits here, and the host goes on.
        torch_stream = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(torch_stream)
        wp.capture_launch(self._graphs[name])
        torch_stream.wait_stream(self._stream)

    def forget(self) -> None:
        """Drop every graph.

        A graph holds its arrays' addresses, so replacing an array invalidates it.
        """
        self._graphs.clear()


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence Warp's greeting and its reports of loaded kernels.

    Warnings and debug logging remain.
    """
    level = wp.config.log_level
    if level == wp.LOG_INFO:
        wp.config.log_level = wp.LOG_WARNING
    try:
        yield
    finally:
        wp.config.log_level = level


@contextmanager
def _no_native_errors() -> Iterator[None]:
    """Silence standard error, where Warp reports a missing NVIDIA driver at any log level."""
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
def _no_garbage_collection() -> Iterator[None]:
    """Pause garbage collection. Freeing an unrelated array or graph would corrupt a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
