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

from .driver import refuse_unusable_gpu


def open_device(asked: str | None) -> torch.device:
    """Start Warp, and return the device to use after checking that Warp can run on it."""
    device = torch.device(choose_device(asked))
    if device.type not in ("cpu", "cuda"):
        raise PolicyEvalError(f"the warp engine runs on cuda or cpu, not on the device {asked!r}.")
    if device.type == "cuda":
        device = torch.device("cuda", cuda_index(str(device)))
    else:
        device = torch.device("cpu")
    start_warp()
    if device.type == "cuda":
        refuse_unusable_gpu(device)
    return device


def start_warp() -> None:
    """Initialise Warp, which prints nothing."""
    with _quiet(), _no_native_errors():
        wp.init()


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
        self._streams: dict[int, Any] = {}

    def run(self, name: Hashable, work: Callable[[], object], times: int = 1) -> None:
        """Launch the graph called `name`, after capturing it from `work` if it is new."""
        if name not in self._graphs:
            with building_on(self._device), _no_garbage_collection(), wp.ScopedCapture() as capture:
                work()
            self._graphs[name] = capture.graph
        stream = self._torch_stream()
        for _ in range(times):
            wp.capture_launch(self._graphs[name], stream)

    def _torch_stream(self) -> Any:
        """Return the stream that torch is using. On one stream, work runs in order with no waiting."""
        if self._device.type != "cuda":
            return None
        stream = torch.cuda.current_stream(self._device)
        if stream.cuda_stream not in self._streams:
            self._streams[stream.cuda_stream] = wp.stream_from_torch(stream)
        return self._streams[stream.cuda_stream]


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
