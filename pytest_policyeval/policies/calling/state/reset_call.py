"""Calling a policy's `reset` with the arguments that its signature asks for."""

import dis
import inspect
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from typing import Any

import numpy as np
import torch

from pytest_policyeval.arrays.seeding import seeded_globals
from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.policies.calling.signatures import parameters_of

_CURE = "Give the policy a reset() or reset(seeds) that starts every row afresh"


class _Meaning(Enum):
    SEEDS = auto()
    # True for the rows to reset.
    DONES = auto()
    # Libraries disagree on whether a true entry resets a row or keeps it.
    MASK = auto()
    ROWS = auto()
    WIDTH = auto()
    DEVICE = auto()


_NAMES = {
    _Meaning.SEEDS: "seed seeds",
    _Meaning.DONES: "done dones done_mask reset_mask resets do_resets terminated is_first episode_start episode_starts",
    _Meaning.MASK: "mask masks",
    _Meaning.ROWS: "env_ids env_idx env_idxs env_indices envs_idx ids idx idxs indices rows",
    _Meaning.WIDTH: "batch_size num_envs n_envs nenvs batch width n",
    _Meaning.DEVICE: "device",
}
_MEANINGS = {name: meaning for meaning, names in _NAMES.items() for name in names.split()}
# Any other optional parameter keeps its default.
_GIVEN_IF_OPTIONAL = ("seed", "seeds", "batch_size", "num_envs", "n_envs")
_FLAGS = (_Meaning.DONES, _Meaning.MASK)


class ResetCall:
    """One `reset` method, and how to call it for all rows.

    Args:
        method: the bound method.
        label: its name in messages.
        device: that of its object's torch modules, or None if there are none.
        own: whether it is the policy's own, whose first parameter gets the seeds unless its name says otherwise.
    """

    def __init__(self, method: Callable[..., object], label: str, device: str | None, *, own: bool = False) -> None:
        self._method = method
        self._device = device
        self._parameters = [
            parameter
            for parameter in parameters_of(method).values()
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        ]
        self.label = f"{label}({', '.join(parameter.name for parameter in self._parameters)})"
        self._given = {
            parameter.name: self._meaning(parameter)
            for parameter in self._parameters
            if parameter.default is parameter.empty or parameter.name in _GIVEN_IF_OPTIONAL
        }
        if own and list(self._given.values()) == [None]:
            self._given = dict.fromkeys(self._given, _Meaning.SEEDS)

    @property
    def understood(self) -> bool:
        """Whether there is a value for every parameter that needs one."""
        return None not in self._given.values()

    @property
    def takes_seeds(self) -> bool:
        return any("seed" in name for name in self._given)

    def __call__(self, seeds: Any) -> None:
        """Reset every row. `seeds` is an array with one for each, or one number for a single episode."""
        if not self.understood:
            unknown = " or ".join(name for name, meaning in self._given.items() if meaning is None)
            raise PolicyEvalError(
                f"it is not clear what {self.label} expects as {unknown}, and a guess could leave one episode's state "
                f"to the next. {_CURE}, or name the parameter seeds, dones, env_ids or batch_size if it is one."
            )
        optional_dones = {
            parameter.name: _Meaning.DONES
            for parameter in self._parameters
            if parameter.name not in self._given and _MEANINGS.get(parameter.name) is _Meaning.DONES
        }
        if optional_dones:
            # With dones=None, some reset every row and others none. This call covers the second kind.
            with suppress(PolicyEvalError), seeded_globals(0):
                self._call(self._given | optional_dones, seeds)
        self._call(self._given, seeds)

    def _meaning(self, parameter: inspect.Parameter) -> _Meaning | None:
        if parameter.name in _MEANINGS:
            return _MEANINGS[parameter.name]
        if "seed" in parameter.name or not _reads(self._method, parameter.name):
            return _Meaning.SEEDS
        return None

    def _call(self, given: dict[str, _Meaning | None], seeds: Any) -> None:
        meanings = set(given.values())
        if not meanings & {*_FLAGS, _Meaning.ROWS}:
            self._call_once(given, seeds, np.asarray, bool, True)
            return
        # A signature does not say which kind of array it takes. Flags are never integers, which would act as indices.
        makers: list[Callable[[Any], Any]] = [np.asarray, lambda array: torch.as_tensor(array, device=self._device)]
        if self._device is not None:
            makers.reverse()
        errors = []
        for dtype in (bool, np.float32):
            for make in makers:
                try:
                    if _Meaning.MASK in meanings:
                        # Under either convention, one of the two calls resets every row and the other none.
                        self._call_once(given, seeds, make, dtype, False)
                    self._call_once(given, seeds, make, dtype, True)
                except Exception as error:
                    errors.append(error)
                else:
                    return
        raise PolicyEvalError(
            f"{self.label} failed when asked to reset all {np.size(seeds)} rows "
            f"({type(errors[0]).__name__}: {errors[0]}). {_CURE}."
        ) from errors[0]

    def _call_once(
        self, given: dict[str, _Meaning | None], seeds: Any, make: Callable[[Any], Any], dtype: Any, mask: bool
    ) -> None:
        arguments, keywords = [], {}
        by_position = True
        for parameter in self._parameters:
            match given.get(parameter.name):
                case _Meaning.SEEDS:
                    value = seeds
                case _Meaning.DONES:
                    value = make(np.ones(np.shape(seeds), dtype))
                case _Meaning.MASK:
                    value = make(np.full(np.shape(seeds), mask, dtype))
                case _Meaning.ROWS:
                    value = make(np.arange(np.size(seeds)))
                case _Meaning.WIDTH:
                    value = int(np.size(seeds))
                case _Meaning.DEVICE:
                    value = torch.device(self._device or "cpu")
                case None:
                    by_position = False
                    continue
            if by_position and parameter.kind is not parameter.KEYWORD_ONLY:
                arguments.append(value)
            else:
                keywords[parameter.name] = value
        self._method(*arguments, **keywords)


def _reads(method: Any, name: str) -> bool:
    """Tell whether a function may use its parameter. If it cannot, any value will do."""
    code = getattr(inspect.unwrap(method), "__code__", None)
    if code is None or name not in code.co_varnames:
        return True
    for instruction in dis.get_instructions(code):
        # From Python 3.13, one instruction can load two variables.
        if instruction.argval == name or (isinstance(instruction.argval, tuple) and name in instruction.argval):
            return True
    return False
