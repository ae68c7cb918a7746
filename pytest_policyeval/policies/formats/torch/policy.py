"""Running an exported torch module, which may be fixed at batch 1 and may keep hidden state in itself."""

import copy
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch

from pytest_policyeval.arrays.seeding import seeded_globals
from pytest_policyeval.arrays.trees import Mask, Tree, leaves, map_leaves, take
from pytest_policyeval.policies.calling.protocol import RowPolicy, gather
from pytest_policyeval.policies.calling.state.reach import script_attributes
from pytest_policyeval.policies.calling.torch_modules import input_dtypes, to_numpy, to_torch


class Exported(RowPolicy):
    """Every batch runs on fresh copies, so no reset method has to be found, and no state outlives an episode."""

    def __init__(self, module: Any, device: str) -> None:
        self._saved = module
        self._device = device
        self.samples = _takes_mode(module)
        # The types of float that it may take. One is left after the first call.
        self._dtypes = input_dtypes(module)
        self._row_by_row: bool | None = None
        self._seeds: Sequence[int] = ()
        self._copies: dict[int | None, Any] = {}

    def reset(self, seeds: Sequence[int]) -> None:
        self._seeds, self._copies = seeds, {}

    def act_on(self, observation: Tree, live: Mask) -> Tree:
        return self._on_rows(observation, live, lambda row, tensors: self._call(self._copy(row), tensors))

    def act_on_device(self, observation: Tree) -> Tree | None:
        tensors = self._tensors(observation)
        with _unoptimized():
            return None if self._takes_single_rows(tensors) else self._call(self._copy(None), tensors)

    def value(self, observation: Tree, live: Mask) -> Any:
        if not (isinstance(self._saved, torch.jit.ScriptModule) and self._saved._c._has_method("value")):
            return None
        return self._on_rows(observation, live, lambda row, tensors: self._fresh().value(tensors))

    def _on_rows(self, observation: Tree, live: Mask, call: Callable[[int | None, Tree], Any]) -> Tree:
        tensors = self._tensors(observation)
        with _unoptimized():
            if not self._takes_single_rows(tensors):
                return to_numpy(call(None, tensors))
            return gather(live, lambda row: take(to_numpy(call(row, take(tensors, slice(row, row + 1)))), 0))

    def _tensors(self, observation: Tree) -> Tree:
        if len(self._dtypes) > 1:
            with seeded_globals(0), _unoptimized():
                taken = (dtype for dtype in self._dtypes if self._takes(observation, dtype))
                # If it takes none, the type of its weights gives the error that names the real misfit.
                self._dtypes = [next(taken, self._dtypes[-1])]
        return to_torch(observation, self._device, self._dtypes[0])

    def _takes(self, observation: Tree, dtype: torch.dtype) -> bool:
        for rows in (slice(0, 1), slice(None)):
            with suppress(RuntimeError, AssertionError, torch.jit.Error):
                self._call(self._fresh(), take(to_torch(observation, self._device, dtype), rows))
                return True
        return False

    def _takes_single_rows(self, tensors: Tree) -> bool:
        if self._row_by_row is None:
            with seeded_globals(0):
                self._row_by_row = self._needs_single_rows(tensors, len(leaves(tensors)[0]))
        return self._row_by_row

    def _call(self, module: Any, tensors: Tree) -> Any:
        return module(tensors, deterministic=self.deterministic) if self.samples else module(tensors)

    def _copy(self, row: int | None) -> Any:
        if row not in self._copies:
            self._copies[row] = self._fresh()
        return self._copies[row]

    def _fresh(self) -> Any:
        # Copying a .pt2 module trips a deprecation inside torch, which whoever evaluates a file cannot change.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            module = copy.deepcopy(self._saved)
        for original, clone in zip(self._saved.parameters(), module.parameters(), strict=True):
            clone.data = original.data
        # An export holds whatever hidden state the module had at the time, which may be from mid-episode.
        for name in _reset_methods(module):
            getattr(module, name)()
        return module

    def _needs_single_rows(self, tensors: Tree, width: int) -> bool:
        first = take(tensors, slice(0, 1))
        module = self._fresh()
        before = _state(module)
        try:
            single = self._call(module, map_leaves(copy.deepcopy, first))
        except (RuntimeError, AssertionError, torch.jit.Error):
            # Fixed at another width, or wrong for this task. The call on the whole batch tells which.
            return False
        if _state(module) != before:
            return True
        try:
            whole = self._call(self._fresh(), map_leaves(copy.deepcopy, tensors))
        except (RuntimeError, AssertionError, torch.jit.Error):
            return True
        # A trace may have baked in view(1, -1) or the like.
        return [leaf.shape[:1] for leaf in leaves(single)] == [(1,)] * len(leaves(single)) and any(
            leaf.shape[:1] != (width,) for leaf in leaves(whole)
        )


def _unoptimized() -> Any:
    """The profiling executor rewrites a graph after its first calls, and with it the last bits of its results."""
    return torch.jit.optimized_execution(False)  # type: ignore[attr-defined]


def _takes_mode(module: Any) -> bool:
    scripted = isinstance(module, torch.jit.ScriptModule)
    return scripted and any(argument.name == "deterministic" for argument in module.forward.schema.arguments)


def _state(module: Any) -> list[Any]:
    """Whatever a call could change: buffers, and in TorchScript, plain attributes too."""

    def frozen(value: Any) -> Any:
        if torch.is_tensor(value):
            return value.shape, value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()
        if isinstance(value, list | tuple | dict):
            return [frozen(inner) for inner in (value.items() if isinstance(value, dict) else value)]
        return value if isinstance(value, int | float | str | None) else type(value)

    values = list(module.buffers())
    scripted: list[Any] = list(module.modules()) if isinstance(module, torch.jit.ScriptModule) else []
    for part in scripted:
        values += script_attributes(part).values()
    return list(map(frozen, values))


def _reset_methods(module: Any) -> list[str]:
    """A TorchScript module's methods with `reset` in their name that need no argument."""
    if not isinstance(module, torch.jit.ScriptModule):
        return []
    compiled: Any = module._c
    return [
        name
        for name in compiled._method_names()
        if "reset" in name
        and "parameters" not in name
        and all(argument.has_default_value() for argument in compiled._get_method(name).schema.arguments[1:])
    ]
