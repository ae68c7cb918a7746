"""A checkpoint's `observe` and `act` functions, which stand between the task and the policy in every step."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np

from pytest_policyeval.arrays.random_streams import Stream
from pytest_policyeval.arrays.trees import Array, Mask, Tree, as_batch, leaves, map_leaves, shapes
from pytest_policyeval.base.errors import PolicyEvalError, error_context, explain
from pytest_policyeval.tasks.objects.graph import is_tensor

from .torch_modules import to_numpy
from .user_callable import Caller

# With the policy's own keys, noise in `observe` would be the same as the policy's.
_KEY_PARTS = {"observe": 1, "act": 2}


class Transform:
    """One of the two functions. It is called as a policy is: with the same arrays, resets and evaluation mode.

    Args:
        option: `"observe"` or `"act"`.
        function: The user's callable, or a class of one.
        key_stream: The policy's or the adversary's stream of JAX keys.
    """

    def __init__(self, option: str, function: Callable[..., Any], key_stream: Stream) -> None:
        if isinstance(function, type):
            function = function()
        self.function = function
        self._option = option
        with self._naming_errors():
            self._caller = Caller(function, sampled=False, key_stream=key_stream, key_part=_KEY_PARTS[option])

    @property
    def takes_tensors(self) -> bool:
        return self._caller.device is not None

    @contextmanager
    def running(self) -> Iterator[None]:
        """Wrap one batch. An error of the batch itself is not put down to the function."""
        with ExitStack() as stack:
            with self._naming_errors():
                stack.enter_context(self._caller.running())
            yield
            with self._naming_errors():
                stack.close()

    def reset(self, seeds: Sequence[int]) -> None:
        self._width = len(seeds)
        with self._naming_errors():
            self._caller.reset(np.array(seeds))

    def __call__(self, batch: Tree) -> Tree:
        """Return the function's result as arrays."""
        result = self._call(batch)
        return map_leaves(partial(self._checked, given=batch), result)

    def on_device(self, batch: Tree) -> Tree:
        """Return the function's result without waiting for the device."""
        result = self._call(batch)
        for leaf in leaves(result):
            self._check_rows(leaf, batch)
        return result

    def on_device_keeping_nan(self, batch: Tree) -> Tree:
        """Do as `on_device`, and give NaN for each row in which the batch has one."""
        flags = [leaf.isnan().reshape(self._width, -1).any(dim=1) for leaf in leaves(batch) if is_tensor(leaf)]
        result = self.on_device(batch)
        if not is_tensor(result):
            return result
        for broken in flags:
            result = result.where(~broken.to(result.device).reshape(-1, *[1] * (result.ndim - 1)), np.nan)
        return result

    def _call(self, batch: Tree) -> Tree:
        try:
            return self._caller.raw_action(batch)
        except Exception as error:
            raise explain(error, f"its {self._option} function broke, given shape {shapes(batch)}") from error

    def _checked(self, leaf: Any, given: Tree) -> Array:
        if isinstance(leaf, str):
            return np.full(self._width, leaf, object)
        self._check_rows(leaf, given)
        array: Array = as_batch(to_numpy(leaf))
        return array

    def _check_rows(self, leaf: Any, given: Tree) -> None:
        if isinstance(leaf, list):
            shape: tuple[int, ...] = (len(leaf),)
        else:
            shape = tuple(getattr(leaf, "shape", ()))
        if shape[:1] == (self._width,):
            return
        found = f"shape {shape}" if shape else f"a {type(leaf).__name__}"
        raise PolicyEvalError(
            f"its {self._option} function returned {found}, given shape {shapes(given)}. It gets a batch, and must "
            f"return arrays, or a dict of them, with a row for each of the {self._width:,} episodes."
        )

    def _naming_errors(self) -> AbstractContextManager[None]:
        return error_context(f"its {self._option} function broke")


def with_nan_in(actions: Tree, rows: Mask) -> Tree:
    """Return the actions with NaN in these rows, so that an `act` such as argmax does not hide a broken policy."""
    if not any(leaf.dtype.kind == "f" for leaf in leaves(actions)):
        raise PolicyEvalError("a NaN that the policy returned became an action. Look at its weights and its inputs.")

    def with_nan(leaf: Array) -> Array:
        copy = leaf.copy()
        if leaf.dtype.kind == "f":
            copy[rows] = np.nan
        return copy

    return map_leaves(with_nan, actions)
