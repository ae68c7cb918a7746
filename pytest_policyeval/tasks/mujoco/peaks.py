"""Keeps the largest values that a task gives to `sim.peak` during one action."""

from collections.abc import Mapping
from typing import Any

from pytest_policyeval.base.errors import PolicyEvalError

from .engine import Arrays


class Peaks:
    """The peaks of one batch. They are open from the start of an action until its signals are recorded."""

    def __init__(self, arrays: Arrays, width: int) -> None:
        self._arrays = arrays
        self._width = width
        self._largest: dict[str, Any] | None = None

    def open(self) -> None:
        """Start an action."""
        self._largest = {}

    def add(self, name: str, values: Any) -> None:
        """Raise the peak called `name` wherever `values` is above it. A NaN stays."""
        if self._largest is None:
            raise PolicyEvalError(f"sim.peak({name!r}) was called outside an action. Call it in substep().")
        if not isinstance(name, str):
            raise PolicyEvalError(f'sim.peak needs a name first, as in sim.peak("speed", ...), not {name!r}.')
        try:
            array = self._arrays.doubles(values)
        except ValueError:
            raise PolicyEvalError(f"sim.peak({name!r}) needs an array of numbers, not {values!r}.") from None
        largest = self._largest.get(name, array)
        if array.shape[:1] != (self._width,) or array.shape != largest.shape:
            raise PolicyEvalError(
                f"sim.peak({name!r}) was given shape {tuple(array.shape)}, but needs a row for each episode, "
                f"({self._width}, ...), and the same shape in every call. A maximum over columns needs axis=1."
            )
        self._largest[name] = self._arrays.xp.maximum(largest, array)

    def close(self, signals: Mapping[str, Any]) -> Mapping[str, Any]:
        """End the action, and return the task's signals together with the peaks."""
        peaks, self._largest = self._largest, None
        if not peaks:
            return signals
        for name in peaks:
            if name in signals:
                raise PolicyEvalError(f"both signals() and sim.peak give the signal {name!r}. Rename one of them.")
        return {**signals, **peaks}
