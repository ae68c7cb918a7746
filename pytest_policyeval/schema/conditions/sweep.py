"""What a sweep runs: one condition at each of several values, on the same seeds."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from pytest_policyeval.base.errors import PolicyEvalError, choices
from pytest_policyeval.base.validation import MAX_EPISODES, is_number, whole_number

from .applied_by_task import Real
from .base import Condition, Range, Value, typed_number

NOMINAL, SAMPLED = "nominal", "sampled"
MAX_VALUES = 1_000
# A sweep is reported at this rate, if no gate asks for one.
USUAL_ENVELOPE_RATE = 0.9
_DEFAULT_COUNT = 11
# Numbers that agree in this many digits are one value, so that 0.3 finds the 0.30000000000000004 of np.arange.
_DIGITS = 12
# The relative error that a little arithmetic can leave in a float.
_NOISE = 1e-14


@dataclass(frozen=True)
class SweepPlan:
    """One sweep of an evaluation. Equal plans are one sweep."""

    # The condition's name.
    name: str
    # Numbers ascend. Strings are in the order of their declaration.
    values: tuple[Value, ...]
    # At each value.
    episodes: int
    # NOMINAL or SAMPLED: what becomes of the other conditions.
    others: str = NOMINAL

    @property
    def is_ordered(self) -> bool:
        """Whether the values are numbers. Only those have an envelope."""
        return not isinstance(self.values[0], str)

    def find(self, value: object) -> Value | None:
        """Return the swept value that a user means, or None if there is none."""
        if not (is_number(value) or isinstance(value, str)):
            return None
        return next((known for known in self.values if _rounded(known) == _rounded(value)), None)


class EnvelopeRate(NamedTuple):
    """A success rate that a test asked of a sweep. The reports give the envelope at it."""

    rate: float
    proven: bool = False


def plan_sweep(
    conditions: Mapping[str, Condition], name: object, values: object, episodes: object, others: object = NOMINAL
) -> SweepPlan:
    """Check the arguments of `Evaluation.sweep`, and return their plan."""
    if not isinstance(name, str) or name not in conditions:
        raise PolicyEvalError(
            f"there is no condition {name!r} to sweep. Declare it in conditions=, which has: {choices(conditions)}."
        )
    if others not in (NOMINAL, SAMPLED):
        raise PolicyEvalError(f'a sweep\'s others must be "{NOMINAL}" or "{SAMPLED}", not {others!r}.')
    condition = conditions[name]
    if values is None:
        values = _default_values(condition)
    checked = _checked_values(condition, name, values)
    most_episodes = MAX_EPISODES // len(checked)
    count = whole_number(episodes, f"the episodes at each value of {name}", 1, most_episodes)
    return SweepPlan(name, checked, count, str(others))


def _default_values(condition: Condition) -> Sequence[Value]:
    if isinstance(condition, Range):
        return _spaced(condition, condition.low, condition.high, _DEFAULT_COUNT)
    return condition.extremes()


def _spaced(condition: Range, low: float, high: float, count: int) -> list[Value]:
    """Return values from `low` to `high`, spaced as the condition's draws are."""
    shares = [step / (count - 1) for step in range(1, count - 1)]
    if isinstance(condition, Real) and condition.log and low > 0:
        between = [low * math.pow(high / low, share) for share in shares]
    else:
        between = [low * (1 - share) + high * share for share in shares]
    if condition.is_whole:
        return [low, *map(round, between), high]
    return [low, *map(_rounded, between), high]


def _checked_values(condition: Condition, name: str, given: object) -> tuple[Value, ...]:
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        raise PolicyEvalError(f"the sweep of {name} takes a list of values, as in [0, 20, 40], not {given!r}.")
    listed = list(islice(given, MAX_VALUES + 1))
    if not listed:
        raise PolicyEvalError(f"the sweep of {name} has no values. Give it some, or leave them out for its range.")
    if len(listed) > MAX_VALUES:
        raise PolicyEvalError(f"the sweep of {name} has over {MAX_VALUES:,} values. Give it fewer.")
    distinct: dict[Value, Value] = {}
    for each in listed:
        value = condition.checked(each, f"a swept value of {name}")
        if isinstance(condition, Range) and isinstance(value, float):
            value = _without_noise(value, condition)
        distinct.setdefault(_rounded(value), value)
    if isinstance(condition.nominal, str):
        return tuple(value for value in condition.extremes() if value in distinct)
    return tuple(sorted(distinct.values()))


def _without_noise(value: float, condition: Range) -> float:
    """Return the number that was meant, where arithmetic has left its last bits wrong."""
    # Terms that should cancel leave a tiny number in place of 0.
    if condition.low <= 0 and abs(value) <= _NOISE * (condition.high - condition.low):
        return 0.0
    rounded = float(_rounded(value))
    if math.isclose(value, rounded, rel_tol=_NOISE):
        return rounded
    return value


def _rounded(value: Value) -> Value:
    if isinstance(value, float):
        return float(f"{value:.{_DIGITS}g}")
    return value


class AskedSweep(NamedTuple):
    """A sweep that a flag, a setting or `evaluate()` adds to every evaluation that has the condition."""

    name: str
    # The text after the =, if there is one.
    span: str | None = None

    @classmethod
    def parse(cls, text: object, source: str) -> "AskedSweep":
        """Read NAME or NAME=LOW:HIGH:COUNT. `source` is where it was given."""
        if isinstance(text, str):
            name, equals, span = (part.strip() for part in text.partition("="))
            if name and not equals:
                return cls(name)
            if name and span.count(":") == 2:
                return cls(name, span)
        raise PolicyEvalError(f"{source} takes NAME or NAME=LOW:HIGH:COUNT, as in push=0:200:11, not {text!r}.")

    def plan(self, conditions: Mapping[str, Condition], episodes: int, source: str) -> SweepPlan:
        """Return the sweep of an evaluation that has these conditions and episodes."""
        if self.span is None:
            return plan_sweep(conditions, self.name, None, episodes)
        condition = conditions[self.name]
        if not isinstance(condition, Range):
            raise PolicyEvalError(f"{self.name} is a choice, so it has no LOW and HIGH. Give {source} only its name.")
        where = f"of {self.name} in {source}"
        *ends, count = map(typed_number, self.span.split(":"))
        low, high = (condition.checked(end, f"each end {where}") for end in ends)
        if low >= high:
            raise PolicyEvalError(f"LOW {where} must be below HIGH, but they are {low:g} and {high:g}.")
        if isinstance(count, float) and count.is_integer():
            count = int(count)
        values = _spaced(condition, low, high, whole_number(count, f"COUNT {where}", 2, MAX_VALUES))
        return plan_sweep(conditions, self.name, values, episodes)
