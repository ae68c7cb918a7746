"""Running an exported torch module, which may be fixed at batch size 1 and may keep hidden state."""

import copy
import re
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch

from pytest_policyeval.arrays.seeding import seeded_globals
from pytest_policyeval.arrays.trees import Mask, Tree, leaves, map_leaves, take
from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.policies.calling.protocol import RowPolicy, gather
from pytest_policyeval.policies.calling.state.reach import script_attributes
from pytest_policyeval.policies.calling.torch_modules import input_dtypes, to_numpy, to_torch

# What an export raises for an input of the wrong shape or dtype.
_INPUT_ERRORS = (RuntimeError, AssertionError, torch.jit.Error)
_TWO_DEVICES = re.compile(r"on the same device|not on the expected device")


class ExportedPolicy(RowPolicy):
    """Runs every batch on fresh copies of a module, so that no state outlives an episode.

    That holds even if the module has no reset method.

    Args:
        module: A TorchScript module, or the module of an exported program.
        device: The torch device that it is on.
    """

    def __init__(self, module: Any, device: str) -> None:
        self._original = module
        self._device = device
        self.samples = _takes_deterministic(module)
        # The float dtypes that it may accept. One is left after the first call.
        self._dtypes = input_dtypes(module)
        self._row_by_row: bool | None = None
        # This batch's copies, by row. The key None is for one copy that runs all rows.
        self._copies: dict[int | None, Any] = {}

    def reset(self, seeds: Sequence[int]) -> None:
        self._copies = {}

    def act_on(self, observation: Tree, live: Mask) -> Tree:
        return self._on_rows(observation, live, lambda row, tensors: self._call(self._copy_for(row), tensors))

    def act_on_device(self, observation: Tree) -> Tree | None:
        tensors = self._tensors(observation)
        with _unoptimized():
            if self._runs_row_by_row(tensors):
                return None
            return self._call(self._copy_for(None), tensors)

    def value(self, observation: Tree, live: Mask) -> Any:
        if not (isinstance(self._original, torch.jit.ScriptModule) and self._original._c._has_method("value")):
            return None
        return self._on_rows(observation, live, lambda row, tensors: self._fresh_copy().value(tensors))

    def _on_rows(self, observation: Tree, live: Mask, call: Callable[[int | None, Tree], Any]) -> Tree:
        """Apply `call(row, tensors)` to each live row, or once to the whole batch with None as the row."""
        tensors = self._tensors(observation)

        def call_on_row(row: int) -> Tree:
            batch_of_one = take(tensors, slice(row, row + 1))
            return take(to_numpy(call(row, batch_of_one)), 0)

        with _unoptimized():
            if self._runs_row_by_row(tensors):
                return gather(live, call_on_row)
            return to_numpy(call(None, tensors))

    def _tensors(self, observation: Tree) -> Tree:
        if len(self._dtypes) > 1:
            with seeded_globals(0), _unoptimized():
                self._dtypes = [self._accepted_dtype(observation)]
        return to_torch(observation, self._device, self._dtypes[0])

    def _accepted_dtype(self, observation: Tree) -> torch.dtype:
        for dtype in self._dtypes:
            if self._accepts(observation, dtype):
                return dtype
        # The dtype is not the problem. With that of the weights, the error will name the real one.
        return self._dtypes[-1]

    def _accepts(self, observation: Tree, dtype: torch.dtype) -> bool:
        """Tell whether the module runs on this dtype, either on one row or on the whole batch."""
        for rows in (slice(0, 1), slice(None)):
            with suppress(*_INPUT_ERRORS):
                self._call(self._fresh_copy(), take(to_torch(observation, self._device, dtype), rows))
                return True
        return False

    def _runs_row_by_row(self, tensors: Tree) -> bool:
        if self._row_by_row is None:
            with seeded_globals(0):
                self._row_by_row = self._needs_single_rows(tensors, len(leaves(tensors)[0]))
        return self._row_by_row

    def _call(self, module: Any, tensors: Tree) -> Any:
        try:
            if self.samples:
                return module(tensors, deterministic=self.deterministic)
            return module(tensors)
        except RuntimeError as error:
            if not _TWO_DEVICES.search(str(error)):
                raise
            raise PolicyEvalError(
                f"its code makes tensors on another device than {self._device}, where its weights are. Give "
                "--policy-device=cpu, or export it again with device=x.device on each tensor that it makes."
            ) from error

    def _copy_for(self, row: int | None) -> Any:
        if row not in self._copies:
            self._copies[row] = self._fresh_copy()
        return self._copies[row]

    def _fresh_copy(self) -> Any:
        """Return a reset copy of the module, which shares the original's parameters."""
        # Copying a .pt2 module trips a deprecation inside torch, which whoever evaluates a file cannot change.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            module = copy.deepcopy(self._original)
        for original, clone in zip(self._original.parameters(), module.parameters(), strict=True):
            clone.data = original.data
        # An export holds whatever hidden state the module had at the time, which may be from mid-episode.
        for name in _reset_methods(module):
            getattr(module, name)()
        return module

    def _needs_single_rows(self, tensors: Tree, width: int) -> bool:
        """Find out by trial whether the module keeps state, or cannot take the whole batch."""
        first = take(tensors, slice(0, 1))
        module = self._fresh_copy()
        before = _state(module)
        try:
            single = self._call(module, map_leaves(copy.deepcopy, first))
        except _INPUT_ERRORS:
            # It is fixed at another batch size, or wrong for this task. The real call will tell which.
            return False
        if _state(module) != before:
            return True
        try:
            whole = self._call(self._fresh_copy(), map_leaves(copy.deepcopy, tensors))
        except _INPUT_ERRORS:
            return True
        # A trace may have baked in view(1, -1) or the like.
        return _has_rows(single, 1) and not _has_rows(whole, width)


def _has_rows(output: Tree, count: int) -> bool:
    return all(leaf.shape[:1] == (count,) for leaf in leaves(output))


def _unoptimized() -> Any:
    """Turn off the profiling executor, whose rewrites of a graph change the last bits of its results."""
    return torch.jit.optimized_execution(False)  # type: ignore[attr-defined]


def _takes_deterministic(module: Any) -> bool:
    scripted = isinstance(module, torch.jit.ScriptModule)
    return scripted and any(argument.name == "deterministic" for argument in module.forward.schema.arguments)


def _state(module: Any) -> list[Any]:
    """Return a snapshot of what a call could change: buffers, and in TorchScript, plain attributes too."""
    values = list(module.buffers())
    if isinstance(module, torch.jit.ScriptModule):
        for part in module.modules():
            values += script_attributes(part).values()
    return [_snapshot(value) for value in values]


def _snapshot(value: Any) -> Any:
    """Return a copy that can be compared with `==`."""
    if torch.is_tensor(value):
        flat = value.detach().cpu().contiguous().flatten()
        return value.shape, flat.view(torch.uint8).numpy().tobytes()
    if isinstance(value, dict):
        return [_snapshot(item) for item in value.items()]
    if isinstance(value, list | tuple):
        return [_snapshot(item) for item in value]
    if isinstance(value, int | float | str | None):
        return value
    return type(value)


def _reset_methods(module: Any) -> list[str]:
    """Name the methods of a TorchScript module that have `reset` in their name and need no argument."""
    if not isinstance(module, torch.jit.ScriptModule):
        return []
    compiled: Any = module._c
    names = []
    for name in compiled._method_names():
        if "reset" not in name or "parameters" in name:
            continue
        arguments = compiled._get_method(name).schema.arguments[1:]
        if all(argument.has_default_value() for argument in arguments):
            names.append(name)
    return names
