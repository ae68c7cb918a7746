"""Lets a MujocoTask use torch tensors as its arrays."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace, TracebackType
from typing import Any

import array_api_compat.torch
import numpy as np
import torch

from pytest_policyeval.arrays.trees import Array, Tree, map_leaves
from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.tasks.mujoco.engine import Arrays

_CREATORS = ("arange", "empty", "eye", "full", "linspace", "ones", "zeros")
# Given a Python number, these would copy it to the device and wait for that.
_WITH_NUMBERS = (
    *("atan2", "clip", "copysign", "hypot", "logaddexp", "maximum", "minimum", "nextafter"),
    *("equal", "not_equal", "greater", "greater_equal", "less", "less_equal"),
    *("logical_and", "logical_or", "logical_xor"),
)
_ABOUT_ARRAYS = re.compile(r"tensor|numpy|ndarray|dtype|same device", re.IGNORECASE)
_ADVICE = (
    "On the warp engine, sim's arrays are float32 torch tensors. Code that runs on both engines calls sim.xp where "
    "it would call numpy, wraps numpy values in sim.asarray(), and copies with sim.xp.asarray(x, copy=True)."
)


class DeviceArrays(Arrays):
    """The array operations for torch tensors on one device. Text stays in numpy arrays.

    Only `on_host` and `stack_on_host` wait for the device.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        functions = dict(vars(array_api_compat.torch))
        # Otherwise sim.xp.zeros(sim.batch) would be on the CPU, whichever device the fields are on.
        for name in _CREATORS:
            functions[name] = partial(functions[name], device=device)
        for name in _WITH_NUMBERS:
            functions[name] = partial(_call_with_tensors, functions[name])
        functions["asarray"] = partial(_asarray, device=device)
        self.xp = SimpleNamespace(**functions)

    def constant(self, values: Any, dtype: Any = None) -> Any:
        if isinstance(dtype, torch.dtype):
            return self.adopt(values).to(dtype)
        if dtype is not None:
            values = np.asarray(self.on_host(values), dtype)
        array = self.adopt(values)
        if torch.is_tensor(array) and array.is_floating_point():
            return array.float()
        return array

    def adopt(self, value: Any) -> Any:
        if torch.is_tensor(value):
            return value.to(self.device)
        if isinstance(value, list | tuple) and any(map(torch.is_tensor, value)):
            return torch.stack([self.adopt(part) for part in value])
        array = np.array(value, order="C")
        if array.dtype.kind not in "fiub":
            return array.astype(object)
        return _to_device(torch.from_numpy(array), self.device)

    def adopt_tree(self, tree: Tree) -> Tree:
        return map_leaves(self.adopt, tree)

    def copy(self, value: Any) -> Any:
        array = self.adopt(value)
        if torch.is_tensor(array):
            return array.clone()
        return array

    def doubles(self, value: Any) -> Any:
        array = self.adopt(value)
        if torch.is_tensor(array):
            return array.to(torch.float64, copy=True)
        return self.adopt(array.astype(float))

    def is_writable(self, value: Any) -> bool:
        # Torch has no read-only tensors. The engine finds such a write afterwards.
        return torch.is_tensor(value)

    def version(self, array: Any) -> object:
        # Comparing the values instead would wait for the device.
        return array._version

    def on_host(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self.on_host(part) for part in value]
        if torch.is_tensor(value):
            return value.numpy(force=True)
        return value

    def stack_on_host(self, series: Sequence[Any]) -> Array:
        if torch.is_tensor(series[0]):
            return torch.stack(list(series)).numpy(force=True)
        return np.array(series)

    @contextmanager
    def running_task(self) -> Iterator[None]:
        """Wrap a task's methods, so that numpy-only code fails with advice, and on every device."""
        try:
            with _NoSilentNumpy() if self.device.type == "cpu" else nullcontext():
                yield
        except (TypeError, AttributeError, RuntimeError) as error:
            if not _ABOUT_ARRAYS.search(str(error)):
                raise
            cause = str(error).partition("\n")[0].rstrip(".:")
            advised = PolicyEvalError(f"{type(error).__name__}: {cause}. {_ADVICE}")
            raise advised.with_traceback(_outside_torch(error.__traceback__)) from None


def _to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if device.type == "cuda":
        # The host waits for the copy unless it is from pinned memory.
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def _asarray(values: Any, /, *, device: torch.device | str, **options: Any) -> Any:
    if torch.is_tensor(values):
        return array_api_compat.torch.asarray(values, device=device, **options)
    return _to_device(array_api_compat.torch.asarray(values, **options), torch.device(device))


def _call_with_tensors(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """Call `function`, with each Python number replaced by a tensor that is made on the device."""
    other = next(filter(torch.is_tensor, arguments), None)

    def filled(value: Any) -> Any:
        if other is None or not isinstance(value, int | float):
            return value
        return torch.full((), value, dtype=torch.result_type(other, value), device=other.device)

    return function(*map(filled, arguments), **{name: filled(value) for name, value in keywords.items()})


def _outside_torch(trace: TracebackType | None) -> TracebackType | None:
    """Return the traceback without torch's own frames, so that it ends in the task's code."""
    if trace is None or trace.tb_frame.f_globals.get("__name__") in ("torch._tensor", "torch.overrides"):
        return None
    return TracebackType(_outside_torch(trace.tb_next), trace.tb_frame, trace.tb_lasti, trace.tb_lineno)


class _NoSilentNumpy(torch.overrides.TorchFunctionMode):
    """Stops numpy from accepting a CPU tensor, because the same code would fail on a GPU."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__array__:
            raise TypeError("a tensor was given to numpy, or combined with a numpy array")
        return func(*args, **kwargs or {})
