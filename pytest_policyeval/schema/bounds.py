"""This module describes the values that a metric can take.

A claim about a mean can be proven only if the metric has a bound on its bad side.
"""

import math
import numbers
from typing import NamedTuple

from pytest_policyeval.base.errors import PolicyEvalError


class Bounds(NamedTuple):
    """Bounds are the least and the greatest possible value. None stands for no bound on that side."""

    low: float | None = None
    high: float | None = None

    def __str__(self) -> str:
        return f"({self.low}, {self.high})"

    @property
    def span(self) -> float | None:
        """The largest difference between two values, where both sides have a bound."""
        if self.low is None or self.high is None:
            return None
        return self.high - self.low

    def negated(self) -> "Bounds":
        """Return the bounds of the value's negative."""
        return Bounds(_negated(self.high), _negated(self.low))

    def widened_by(self, other: "Bounds") -> "Bounds":
        """Return the bounds of a value that obeys either."""
        low = high = None
        if self.low is not None and other.low is not None:
            low = min(self.low, other.low)
        if self.high is not None and other.high is not None:
            high = max(self.high, other.high)
        return Bounds(low, high)

    def contains(self, value: float) -> bool:
        """Say whether a value lies within the bounds, which include their ends."""
        too_low = self.low is not None and value < self.low
        too_high = self.high is not None and value > self.high
        return not (too_low or too_high)

    def narrowed_by(self, other: "Bounds") -> "Bounds":
        """Return the bounds of a value that obeys both."""
        lows = [low for low in (self.low, other.low) if low is not None]
        highs = [high for high in (self.high, other.high) if high is not None]
        return Bounds(max(lows, default=None), min(highs, default=None))


def read_bounds(given: object, metric: str) -> Bounds:
    """Check a user's `bounds=` argument. An infinite end is the same as None."""
    if given is None:
        return Bounds()
    problem = PolicyEvalError(
        f"the bounds of {metric!r} must be (low, high) with low below high, not {given!r}. "
        "Write None for a side with no bound, as in bounds=(0, None)."
    )
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise problem
    ends = []
    for end, unbounded in zip(given, (-math.inf, math.inf), strict=True):
        if end is None:
            ends.append(unbounded)
        elif isinstance(end, numbers.Real) and not isinstance(end, bool):
            ends.append(float(end))
        else:
            raise problem
    low, high = ends
    if not low < high:
        raise problem
    return Bounds(finite_or_none(low), finite_or_none(high))


def finite_or_none(value: float) -> float | None:
    if math.isfinite(value):
        return value
    return None


def _negated(end: float | None) -> float | None:
    if end is None:
        return None
    return -end
