"""What all conditions have in common."""

import math
import re
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.base.validation import is_number

Value = float | int | str

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)


class Condition(ABC):
    """Something that differs from episode to episode, with the range in which the policy should work."""

    #: The value at which an episode is as it would be without the condition.
    nominal: Value
    unit: str
    #: Whether the task reads and applies it, and not this package.
    is_applied_by_task: ClassVar[bool] = False

    @abstractmethod
    def at(self, share: float) -> Value:
        """Return the value that a uniform draw from 0 to 1, without 1, stands for."""

    @abstractmethod
    def checked(self, value: object, name: str) -> Value:
        """Return a value in this condition's own type, or raise if it can never have it. It may be out of range."""

    @abstractmethod
    def parse(self, text: str, name: str) -> Value:
        """Return the value that a user has typed."""

    @abstractmethod
    def extremes(self) -> tuple[Value, ...]:
        """Return the ends of the range, the one that is furthest from nominal first."""

    @abstractmethod
    def range_text(self) -> str:
        """Return the range as reports show it."""

    def described(self) -> dict[str, Any]:
        """Return its class's name, its arguments, its nominal value and its unit, as JSON can hold them."""
        described = {"kind": type(self).__name__, "nominal": self.nominal, "unit": self.unit}
        for name, value in vars(self).items():
            if isinstance(value, tuple):
                value = list(value)
            # Frozen numbers have their plain form as `value`.
            described[name] = getattr(value, "value", value)
        return described

    def text(self, value: Value) -> str:
        """Return a value with its unit, as reports show it."""
        return f"{value_text(value)} {self.unit}".rstrip()


class Range(Condition):
    """A condition whose values are numbers from `low` to `high`."""

    low: float
    high: float
    nominal: float
    #: Whether its values are whole numbers.
    is_whole: ClassVar[bool] = False
    #: The least and the greatest value that mean anything.
    limits: ClassVar[tuple[float, float]] = (-math.inf, math.inf)

    def _check_range(self) -> None:
        kind = f"vary.{type(self).__name__}"
        low = self.checked(self.low, f"{kind}'s low")
        high = self.checked(self.high, f"{kind}'s high")
        if low > high:
            raise PolicyEvalError(f"{kind} has an empty range, from {low} to {high}. Give the lower end first.")
        self._set("low", low)
        self._set("high", high)

    def _set(self, name: str, value: object) -> None:
        """Set a field of a frozen condition as it is made."""
        object.__setattr__(self, name, value)

    def at(self, share: float) -> Value:
        if self.is_whole:
            return int(self.low) + math.floor(share * (self.high - self.low + 1))
        return self.low + share * (self.high - self.low)

    def checked(self, value: object, name: str) -> float:
        least, most = self.limits
        if is_number(value) and math.isfinite(value) and least <= value <= most:
            if not self.is_whole:
                # Adding 0 turns -0 into 0.
                return float(value) + 0.0
            if value == int(value):
                return int(value)
        expected = "a whole number" if self.is_whole else "a finite number"
        if math.isfinite(most):
            expected += f" from {least:,} to {most:,}"
        elif math.isfinite(least):
            expected += f" of {least:g} or more"
        raise PolicyEvalError(f"{name} must be {expected}, not {value!r}.")

    def parse(self, text: str, name: str) -> Value:
        return self.checked(typed_number(text), name)

    def extremes(self) -> tuple[Value, ...]:
        ends = {self.high: None, self.low: None}
        return tuple(sorted(ends, key=lambda end: abs(end - self.nominal), reverse=True))

    def range_text(self) -> str:
        if self.low == self.high:
            return self.text(self.low)
        return f"{value_text(self.low)} to {self.text(self.high)}"


def typed_number(text: str) -> float | str:
    """Return the number that a text spells, or else the text."""
    if _NUMBER.fullmatch(text.strip()):
        return float(text)
    return text


def value_text(value: Value) -> str:
    """Return a value as reports show it, to four significant digits unless it is whole or large."""
    if isinstance(value, float) and abs(value) < 10_000:
        return f"{value:.4g}"
    if isinstance(value, float):
        return f"{value:.0f}"
    return str(value)


def exact_text(value: Value) -> str:
    """Return a value in the fewest digits that give it back."""
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return str(value)
