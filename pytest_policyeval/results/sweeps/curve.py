"""One checkpoint's results along a sweep."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from pytest_policyeval.results.result import Rate, Result
from pytest_policyeval.schema.conditions.base import Value
from pytest_policyeval.schema.conditions.sweep import EnvelopeRate
from pytest_policyeval.schema.significance import LEVEL
from pytest_policyeval.stats.envelope import envelope_of
from pytest_policyeval.stats.intervals import rate_lower_bound
from pytest_policyeval.stats.samples import Sample


class Envelope(NamedTuple):
    """The least and the greatest value of an envelope, in the condition's units."""

    low: float
    high: float

    def __repr__(self) -> str:
        return repr(tuple(self))


@dataclass(frozen=True)
class Curve:
    """One checkpoint's episodes at each swept value, in the sweep's order."""

    results: Mapping[Value, Result]
    nominal: Value

    @property
    def success(self) -> dict[Value, Rate]:
        """The success rate at each value. It is empty without a success rule."""
        return {value: result.success for value, result in self.results.items() if result.success}

    def sample(self, value: Value) -> Sample:
        """Return 1 for each success at a value and 0 for each failure, with the copies marked."""
        result = self.results[value]
        return result.sample([bool(row.success) for row in result.rows])

    def holds(self, value: Value, asked: EnvelopeRate, level: float = LEVEL) -> bool:
        """Say whether a value reaches a rate. `level` is the one-sided significance level of a proof."""
        success = self.results[value].success
        if success is None or success.rate < asked.rate:
            return False
        return not asked.proven or rate_lower_bound(self.sample(value), level) >= asked.rate

    def holding(self, asked: EnvelopeRate) -> list[Value]:
        """Return the values that reach a rate, in any order of values. Their proofs share the level."""
        return [value for value in self.results if self.holds(value, asked, LEVEL / len(self.results))]

    def envelope(self, asked: EnvelopeRate) -> Envelope | None:
        """Return the ends of the unbroken run of values around nominal that reach a rate. Strings have none."""
        if isinstance(self.nominal, str):
            return None
        values = [value for value in self.results if not isinstance(value, str)]
        run = envelope_of(values, self.nominal, lambda index, level: self.holds(values[index], asked, level))
        if not run:
            return None
        return Envelope(values[run[0]], values[run[-1]])
