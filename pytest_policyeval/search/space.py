"""The values that a search may give the conditions, and the ways in which shrinking moves them."""

import math
from collections.abc import Collection, Mapping

import numpy as np

from pytest_policyeval.arrays.trees import Array
from pytest_policyeval.schema.conditions.applied_by_task import Real
from pytest_policyeval.schema.conditions.base import Condition, Range, Value

# A value for each searched condition, by name.
Point = Mapping[str, Value]

_BELOW_ONE = math.nextafter(1, 0)
# A moved value is rounded at this digit of its range's length, so that a case is easy to read and to type.
_DIGITS = 3


class Space:
    """The conditions that are searched. Every value that it gives is nominal, or within its range."""

    def __init__(self, conditions: Mapping[str, Condition]) -> None:
        self.conditions = conditions
        self.nominal: Point = {name: condition.nominal for name, condition in conditions.items()}
        #: For each condition, how many values it has if it is a choice, or else 0.
        self.choice_counts: Array = np.array([_choice_count(condition) for condition in conditions.values()])

    def point_at(self, shares: Array) -> Point:
        """Return the values at a share from 0 to 1 of each range."""
        pairs = zip(self.conditions.items(), shares.tolist(), strict=True)
        return {name: _value_at(condition, share) for (name, condition), share in pairs}

    def point_of(self, conditions: Mapping[str, Value]) -> Point:
        """Return an episode's values of the searched conditions."""
        return {name: conditions[name] for name in self.conditions}

    def departed(self, point: Point) -> list[str]:
        """Return the names whose values are not nominal."""
        return [name for name, value in self.nominal.items() if point[name] != value]

    def departure(self, point: Point, name: str) -> float:
        """Return how far a value is from nominal, as a share of the way to the furthest end of its range."""
        condition = self.conditions[name]
        if not isinstance(condition, Range):
            return float(point[name] != condition.nominal)
        furthest = float(condition.extremes()[0]) - condition.nominal
        return abs((float(point[name]) - condition.nominal) / furthest)

    def reset(self, point: Point, names: Collection[str]) -> Point:
        """Return a point with these conditions nominal."""
        return {**point, **{name: self.nominal[name] for name in names}}

    def scaled(self, point: Point, factor: float, names: Collection[str] | None = None) -> Point:
        """Return a point with the departures of these conditions, or of all, times a factor. Choices stay."""
        moved = dict(point)
        for name in self.departed(point):
            condition = self.conditions[name]
            if isinstance(condition, Range) and (names is None or name in names):
                moved[name] = _scaled(condition, float(point[name]), factor)
        return moved

    def is_like(self, point: Point, causes: Point) -> bool:
        """Return whether a point has each of these causes: the same choice, or at least half the departure."""
        for name, value in causes.items():
            condition = self.conditions[name]
            if not isinstance(condition, Range):
                if point[name] != value:
                    return False
            elif (float(point[name]) - condition.nominal) / (float(value) - condition.nominal) < 0.5:
                return False
        return True

    def side(self, point: Point, name: str) -> Value:
        """Return what tells two causes in one condition apart: a choice's value, or the sign of a departure."""
        condition = self.conditions[name]
        if isinstance(condition, Range):
            return math.copysign(1, float(point[name]) - condition.nominal)
        return point[name]


def _choice_count(condition: Condition) -> int:
    if isinstance(condition, Range):
        return 0
    return len(condition.extremes())


def _value_at(condition: Condition, share: float) -> Value:
    if isinstance(condition, Range) and share == 1:
        return condition.high
    return condition.at(min(share, _BELOW_ONE))


def _scaled(condition: Range, value: float, factor: float) -> Value:
    nominal = condition.nominal
    if isinstance(condition, Real) and condition.log and nominal > 0:
        moved = nominal * math.pow(value / nominal, factor)
    else:
        moved = nominal + (value - nominal) * factor
    return condition.checked(min(max(_rounded(condition, moved), condition.low), condition.high), "a shrunk value")


def _rounded(condition: Range, value: float) -> float:
    if condition.is_whole:
        return round(value)
    size = condition.high - condition.low
    if isinstance(condition, Real) and condition.log:
        size = min(size, value)
    if size <= 0:
        return value
    return round(value, _DIGITS - 1 - math.floor(math.log10(size)))
