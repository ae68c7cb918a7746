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

_ADVICE = "Give the policy a reset() or reset(seeds) that starts every row afresh"


class _Argument(Enum):
    """What a parameter of a `reset` method stands for."""

    SEEDS = auto()
    # True for the rows to reset.
    DONES = auto()
    # Libraries disagree on whether a true entry resets a row or keeps it.
    MASK = auto()
    ROWS = auto()
    WIDTH = auto()
    DEVICE = auto()


_NAMES = {
    _Argument.SEEDS: "seed seeds",
    _Argument.DONES: (
        "done dones done_mask reset_mask resets do_resets terminated is_first episode_start episode_starts"
    ),
    _Argument.MASK: "mask masks",
    _Argument.ROWS: "env_ids env_idx env_idxs env_indices envs_idx ids idx idxs indices rows",
    _Argument.WIDTH: "batch_size num_envs n_envs nenvs batch width n",
    _Argument.DEVICE: "device",
}
_MEANINGS = {name: meaning for meaning, names in _NAMES.items() for name in names.split()}
# Any other optional parameter keeps its default.
_PASSED_IF_OPTIONAL = ("seed", "seeds", "batch_size", "num_envs", "n_envs")
_FLAGS = (_Argument.DONES, _Argument.MASK)


class ResetCall:
    """One `reset` method, and how to call it for all rows.

    Args:
        method: The bound method.
        label: The method's name in messages.
        device: The device of its object's torch modules, or None if there are none.
        own: Whether it is the policy's own reset. That one's only parameter gets the seeds, unless
            its name says otherwise.
    """

    def __init__(self, method: Callable[..., object], label: str, device: str | None, *, own: bool = False) -> None:
        self._method = method
        self._device = device
        self._parameters = [
            parameter
            for parameter in parameters_of(method).values()
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        ]
        names = ", ".join(parameter.name for parameter in self._parameters)
        self.label = f"{label}({names})"
        # The parameters to pass, and what each stands for. None means that this is not known.
        self._passed = {
            parameter.name: self._argument_for(parameter)
            for parameter in self._parameters
            if parameter.default is parameter.empty or parameter.name in _PASSED_IF_OPTIONAL
        }
        if own and list(self._passed.values()) == [None]:
            self._passed = dict.fromkeys(self._passed, _Argument.SEEDS)

    @property
    def understood(self) -> bool:
        """Whether there is a value for every parameter that needs one."""
        return None not in self._passed.values()

    @property
    def takes_seeds(self) -> bool:
        """Whether a parameter is named for seeds."""
        return any("seed" in name for name in self._passed)

    def __call__(self, seeds: Any) -> None:
        """Reset every row. `seeds` is an array with one for each, or one number for a single episode."""
        if not self.understood:
            unknown = " or ".join(name for name, meaning in self._passed.items() if meaning is None)
            raise PolicyEvalError(
                f"it is not clear what {self.label} expects as {unknown}, and a guess could leave one episode's state "
                f"to the next. {_ADVICE}, or name the parameter seeds, dones, env_ids or batch_size if it is one."
            )
        optional_dones = {
            parameter.name: _Argument.DONES
            for parameter in self._parameters
            if parameter.name not in self._passed and _MEANINGS.get(parameter.name) is _Argument.DONES
        }
        if optional_dones:
            # With dones=None, some methods reset every row and others none. This call is for the latter.
            with suppress(PolicyEvalError), seeded_globals(0):
                self._call(self._passed | optional_dones, seeds)
        self._call(self._passed, seeds)

    def _argument_for(self, parameter: inspect.Parameter) -> _Argument | None:
        if parameter.name in _MEANINGS:
            return _MEANINGS[parameter.name]
        if "seed" in parameter.name or not _uses_parameter(self._method, parameter.name):
            return _Argument.SEEDS
        return None

    def _call(self, passed: dict[str, _Argument | None], seeds: Any) -> None:
        """Call the method, trying each kind of array for its flags or rows until one is accepted."""
        meanings = set(passed.values())
        if not meanings & {*_FLAGS, _Argument.ROWS}:
            self._call_once(passed, seeds, np.asarray, bool, mask=True)
            return
        # A signature does not say which kind of array it takes.
        # Flags are never passed as integers, which would act as indices.
        array_makers: list[Callable[[Any], Any]] = [
            np.asarray,
            lambda array: torch.as_tensor(array, device=self._device),
        ]
        if self._device is not None:
            array_makers.reverse()
        errors = []
        for dtype in (bool, np.float32):
            for make_array in array_makers:
                try:
                    if _Argument.MASK in meanings:
                        # Under either convention, one of the two calls resets every row and the other none.
                        self._call_once(passed, seeds, make_array, dtype, mask=False)
                    self._call_once(passed, seeds, make_array, dtype, mask=True)
                except Exception as error:
                    errors.append(error)
                else:
                    return
        raise PolicyEvalError(
            f"{self.label} failed when asked to reset all {np.size(seeds)} rows "
            f"({type(errors[0]).__name__}: {errors[0]}). {_ADVICE}."
        ) from errors[0]

    def _call_once(
        self, passed: dict[str, _Argument | None], seeds: Any, make_array: Callable[[Any], Any], dtype: Any, mask: bool
    ) -> None:
        arguments = []
        keywords = {}
        by_position = True
        for parameter in self._parameters:
            match passed.get(parameter.name):
                case _Argument.SEEDS:
                    value = seeds
                case _Argument.DONES:
                    value = make_array(np.ones(np.shape(seeds), dtype))
                case _Argument.MASK:
                    value = make_array(np.full(np.shape(seeds), mask, dtype))
                case _Argument.ROWS:
                    value = make_array(np.arange(np.size(seeds)))
                case _Argument.WIDTH:
                    value = int(np.size(seeds))
                case _Argument.DEVICE:
                    value = torch.device(self._device or "cpu")
                case None:
                    # This one keeps its default, so the rest must be passed by name.
                    by_position = False
                    continue
            if by_position and parameter.kind is not parameter.KEYWORD_ONLY:
                arguments.append(value)
            else:
                keywords[parameter.name] = value
        self._method(*arguments, **keywords)


def _uses_parameter(method: Any, name: str) -> bool:
    """Tell whether a function may use its parameter. If it cannot, any value will do."""
    code = getattr(inspect.unwrap(method), "__code__", None)
    if code is None or name not in code.co_varnames:
        return True
    for instruction in dis.get_instructions(code):
        # From Python 3.13, one instruction can load two variables.
        if instruction.argval == name or (isinstance(instruction.argval, tuple) and name in instruction.argval):
            return True
    return False
