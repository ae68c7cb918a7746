"""A checkpoint's `observe` and `act` functions, which stand between the task and the policy in every step."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np

from pytest_policyeval.arrays.trees import Array, Tree, as_batch, leaves, map_leaves, shapes
from pytest_policyeval.base.errors import PolicyEvalError, error_context, explain

from .torch_modules import to_numpy
from .user_callable import Caller


class Transform:
    """One of the two functions. It is called as a policy is: with the same arrays, resets and evaluation mode.

    Args:
        option: `"observe"` or `"act"`.
        function: The user's callable, or a class of one.
    """

    def __init__(self, option: str, function: Callable[..., Any]) -> None:
        if isinstance(function, type):
            function = function()
        self.function = function
        self._option = option
        with self._naming_errors():
            self._caller = Caller(function, sampled=False)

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
