"""The conditions that a task reads and applies itself."""

import math
import numbers
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from pytest_policyeval.base.errors import PolicyEvalError, choices
from pytest_policyeval.base.validation import is_number, switch

from .base import Condition, Range, Value, typed_number, value_text


class _TaskRange(Range):
    is_applied_by_task = True

    def _check_nominal(self) -> None:
        kind = f"vary.{type(self).__name__}"
        if not isinstance(self.unit, str):
            raise PolicyEvalError(f'{kind}\'s unit must be text, such as "m/s", not {self.unit!r}.')
        nominal: float | None = self.nominal
        if nominal is None:
            if not self.low <= 0 <= self.high:
                raise PolicyEvalError(
                    f"{kind} runs from {self.range_text()}, without 0. Give its usual value, as in nominal={self.low}."
                )
            nominal = 0
        self._set("nominal", self.checked(nominal, f"{kind}'s nominal"))


@dataclass(frozen=True)
class Real(_TaskRange):
    """A number that the task applies, drawn uniformly.

    Args:
        low: The lower end of the range.
        high: The upper end of the range.
        nominal: The usual value. The default is 0, if that is in the range.
        unit: What reports write after a value, such as "m/s".
        log: Whether the logarithm is drawn uniformly, for a range of several orders of magnitude.
    """

    low: float
    high: float
    _: KW_ONLY
    nominal: Any = None
    unit: str = ""
    log: bool = False

    def __post_init__(self) -> None:
        self._check_range()
        if switch(self.log, "vary.Real's log") and self.low <= 0:
            raise PolicyEvalError(f"with log=True, vary.Real's low must be above 0, not {self.low}.")
        self._check_nominal()

    def at(self, share: float) -> Value:
        if not self.log:
            return super().at(share)
        return min(self.high, self.low * math.pow(self.high / self.low, share))


@dataclass(frozen=True)
class Integer(_TaskRange):
    """A whole number that the task applies, drawn uniformly.

    Args:
        low: The least value.
        high: The greatest value, which is drawn too.
        nominal: The usual value. The default is 0, if that is in the range.
        unit: What reports write after a value.
    """

    low: int
    high: int
    _: KW_ONLY
    nominal: Any = None
    unit: str = ""
    is_whole = True
    # A float holds every whole number in this range exactly.
    limits = (-(2**52), 2**52)

    def __post_init__(self) -> None:
        self._check_range()
        self._check_nominal()


@dataclass(frozen=True)
class Choice(Condition):
    """One of several values that the task applies, each drawn equally often.

    Args:
        values: Numbers, or strings.
        nominal: The usual one of them. The default is the first.
    """

    values: Sequence[Value]
    _: KW_ONLY
    nominal: Any = None
    unit = ""
    is_applied_by_task = True

    def __post_init__(self) -> None:
        values = _plain_values(self.values)
        object.__setattr__(self, "values", values)
        nominal = values[0]
        if self.nominal is not None:
            nominal = self.checked(self.nominal, "vary.Choice's nominal")
        object.__setattr__(self, "nominal", nominal)

    def at(self, share: float) -> Value:
        return self.values[math.floor(share * len(self.values))]

    def checked(self, value: object, name: str) -> Value:
        if isinstance(value, str) or is_number(value):
            for known in self.values:
                if known == value:
                    return known
        raise PolicyEvalError(f"{name} must be one of {choices(self.values)}, not {value!r}.")

    def parse(self, text: str, name: str) -> Value:
        if text in self.values:
            return text
        # What is typed loses the spaces at its ends.
        spaced = [value for value in self.values if isinstance(value, str) and value.strip() == text]
        if len(spaced) == 1:
            return spaced[0]
        return self.checked(typed_number(text), name)

    def extremes(self) -> tuple[Value, ...]:
        return tuple(self.values)

    def range_text(self) -> str:
        return " or ".join(map(value_text, self.values))


def _plain_values(given: object) -> tuple[Value, ...]:
    """Return a choice's values as Python's own strings, integers or floats, all of one type."""
    if isinstance(given, str | bytes | set | frozenset) or not isinstance(given, Iterable):
        raise PolicyEvalError(f'vary.Choice takes a list of values, as in ["ice", "sand"], not {given!r}.')
    listed = list(given)
    values: tuple[Value, ...]
    if all(isinstance(value, str) and value for value in listed):
        values = tuple(map(str.__str__, listed))
    elif not all(is_number(value) and math.isfinite(value) for value in listed):
        raise PolicyEvalError(f"vary.Choice's values must all be numbers, or all strings with text, not {listed!r}.")
    elif all(isinstance(value, numbers.Integral) for value in listed):
        values = tuple(map(int, listed))
    else:
        values = tuple(map(float, listed))
    if not values:
        raise PolicyEvalError("vary.Choice has an empty range. Give it at least one value.")
    if len(set(values)) < len(values):
        raise PolicyEvalError(f"vary.Choice has a value twice in {listed!r}. Give each once.")
    return values
