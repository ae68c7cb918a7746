"""Torch tensors as the arrays of a MujocoTask."""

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
    """Only `on_host` and `stack_on_host` wait for the device. Text stays in numpy's arrays."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        names = vars(array_api_compat.torch)
        # Otherwise sim.xp.zeros(sim.batch) would be on the CPU, whichever device the fields are on.
        creators = {name: partial(names[name], device=device) for name in _CREATORS}
        filling = {name: partial(_filling_numbers, names[name]) for name in _WITH_NUMBERS}
        self.xp = SimpleNamespace(**names | creators | filling | {"asarray": partial(_asarray, device=device)})

    def constant(self, values: Any, dtype: Any = None) -> Any:
        if isinstance(dtype, torch.dtype):
            return self.adopt(values).to(dtype)
        array = self.adopt(values if dtype is None else np.asarray(self.on_host(values), dtype))
        return array.float() if torch.is_tensor(array) and array.is_floating_point() else array

    def adopt(self, value: Any) -> Any:
        if torch.is_tensor(value):
            return value.to(self.device)
        if isinstance(value, list | tuple) and any(map(torch.is_tensor, value)):
            return torch.stack([self.adopt(part) for part in value])
        array = np.array(value, order="C")
        if array.dtype.kind not in "fiub":
            return array.astype(object)
        return _sent(torch.from_numpy(array), self.device)

    def adopt_tree(self, tree: Tree) -> Tree:
        return map_leaves(self.adopt, tree)

    def copy(self, value: Any) -> Any:
        array = self.adopt(value)
        return array.clone() if torch.is_tensor(array) else array

    def doubles(self, value: Any) -> Any:
        array = self.adopt(value)
        return array.to(torch.float64, copy=True) if torch.is_tensor(array) else self.adopt(array.astype(float))

    def is_writable(self, value: Any) -> bool:
        # Torch has no read-only tensors. The engine finds such a write afterwards.
        return torch.is_tensor(value)

    def on_host(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self.on_host(part) for part in value]
        return value.numpy(force=True) if torch.is_tensor(value) else value

    def stack_on_host(self, series: Sequence[Any]) -> Array:
        return torch.stack(list(series)).numpy(force=True) if torch.is_tensor(series[0]) else np.array(series)

    @contextmanager
    def running_task(self) -> Iterator[None]:
        """Around a task's methods, so that code for numpy alone fails with advice, and on every device alike."""
        try:
            with _NoSilentNumpy() if self.device.type == "cpu" else nullcontext():
                yield
        except (TypeError, AttributeError, RuntimeError) as error:
            if not _ABOUT_ARRAYS.search(str(error)):
                raise
            cause = str(error).partition("\n")[0].rstrip(".:")
            advised = PolicyEvalError(f"{type(error).__name__}: {cause}. {_ADVICE}")
            raise advised.with_traceback(_outside_torch(error.__traceback__)) from None


def _sent(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Only a copy from pinned memory lets the host go on."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def _asarray(values: Any, /, *, device: torch.device | str, **options: Any) -> Any:
    if torch.is_tensor(values):
        return array_api_compat.torch.asarray(values, device=device, **options)
    return _sent(array_api_compat.torch.asarray(values, **options), torch.device(device))


def _filling_numbers(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    other = next(filter(torch.is_tensor, arguments), None)

    def filled(value: Any) -> Any:
        if other is None or not isinstance(value, int | float):
            return value
        return torch.full((), value, dtype=torch.result_type(other, value), device=other.device)

    return function(*map(filled, arguments), **{name: filled(value) for name, value in keywords.items()})


def _outside_torch(trace: TracebackType | None) -> TracebackType | None:
    if trace is None or trace.tb_frame.f_globals.get("__name__") in ("torch._tensor", "torch.overrides"):
        return None
    return TracebackType(_outside_torch(trace.tb_next), trace.tb_frame, trace.tb_lasti, trace.tb_lineno)


class _NoSilentNumpy(torch.overrides.TorchFunctionMode):
    """numpy takes a tensor that is on the CPU, but not one that is on a GPU."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__array__:
            raise TypeError("a tensor was given to numpy, or combined with a numpy array")
        return func(*args, **kwargs or {})
