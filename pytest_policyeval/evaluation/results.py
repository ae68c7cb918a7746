"""The numbers of one evaluation. Gates and every report read them from here."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ..records.rows import SIMULATION_PROBLEM, Row
from ..records.text import likely, percent, points
from ..stats.means import bootstrap
from ..stats.paired import paired_test
from ..stats.rates import wilson


@dataclass(frozen=True)
class Rate:
    """`count` of `n`, with Wilson's 95% interval."""

    count: int
    n: int
    rate: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.count:,} of {self.n:,} ({percent(self.rate)}, likely {likely(self.low, self.high)})"


def rate_of(count: int, n: int) -> Rate:
    return Rate(count, n, count / n, *wilson(count, n))


@dataclass(frozen=True)
class Mean:
    """The mean of `n` values, with a 95% bootstrap interval. `values` has one for each episode, NaN where absent."""

    mean: float
    low: float
    high: float
    n: int
    values: NDArray[np.float64] = field(repr=False, compare=False)


def mean_of(values: Sequence[float]) -> Mean:
    array = np.array(values, np.float64)
    present = array[~np.isnan(array)]
    return Mean(float(present.mean()), *bootstrap(present), len(present), array)


@dataclass(frozen=True)
class Comparison:
    """The policy against the baseline, episode by episode. `improved` and `regressed` are episode numbers."""

    verdict: str
    improved: tuple[int, ...]
    regressed: tuple[int, ...]
    difference: float
    low: float
    high: float
    p_value: float

    def __str__(self) -> str:
        return (
            f"{points(self.difference, self.low, self.high)} "
            f"({len(self.improved):,} improved, {len(self.regressed):,} regressed, p = {self.p_value:.2g})"
        )


@dataclass(frozen=True)
class FailureGroup:
    """The failures that missed the same checks, worst first: the lowest reward, then the fewest steps."""

    missed: tuple[str, ...]
    rows: tuple[Row, ...]

    @property
    def episodes(self) -> list[int]:
        return sorted(row.number for row in self.rows)


class Result:
    """One checkpoint's episodes."""

    def __init__(self, rows: Sequence[Row], rules: Sequence[str]) -> None:
        # A rule with both checks and asserts is a check of its own only where an assert failed. It held elsewhere.
        asserted = [rule for rule in rules if any(rule in row.checks for row in rows)]
        self.rows = tuple(
            row
            if row.problem or all(rule in row.checks for rule in asserted)
            else replace(row, checks={**row.checks, **{rule: row.checks.get(rule, True) for rule in asserted}})
            for row in rows
        )
        self.success = rate_of(sum(bool(row.success) for row in rows), len(rows)) if rules else None

    @cached_property
    def checks(self) -> Mapping[str, Rate]:
        made = Counter(name for row in self.rows for name in row.checks)
        held = Counter(name for row in self.rows for name, value in row.checks.items() if value)
        return {name: rate_of(held[name], n) for name, n in made.items()}

    @cached_property
    def endings(self) -> Mapping[str, int]:
        return dict(Counter(row.ending for row in self.rows).most_common())

    @cached_property
    def metrics(self) -> Mapping[str, Mean]:
        # The reward and length of an episode that blew up say nothing about the policy.
        sound = [None if row.problem else row for row in self.rows]
        names = ("total_reward", "steps") if any(sound) else ()
        return {name: mean_of([getattr(row, name) if row else np.nan for row in sound]) for name in names}

    @cached_property
    def failure_groups(self) -> Sequence[FailureGroup]:
        """The largest first."""
        groups: dict[frozenset[str], list[Row]] = {}
        for row in self.rows:
            if row.success is False:
                groups.setdefault(frozenset(row.missed), []).append(row)
        return [
            FailureGroup(
                rows[0].missed or (SIMULATION_PROBLEM,),
                tuple(sorted(rows, key=lambda row: (row.total_reward, row.steps))),
            )
            for rows in sorted(groups.values(), key=len, reverse=True)
        ]

    @cached_property
    def problems(self) -> Sequence[Row]:
        return [row for row in self.rows if row.problem]

    @cached_property
    def clipped(self) -> float:
        """The share of steps on which the action had to be clipped to the task's bounds."""
        return sum(row.clipped_steps for row in self.rows) / max(1, sum(row.steps for row in self.rows))

    @cached_property
    def distinct_episodes(self) -> int:
        return len({row.digest for row in self.rows})


def compare_success(policy: Result, baseline: Result) -> Comparison:
    pairs = list(zip(policy.rows, baseline.rows, strict=True))
    improved = tuple(new.number for new, old in pairs if new.success and not old.success)
    regressed = tuple(new.number for new, old in pairs if old.success and not new.success)
    test = paired_test(len(improved), len(regressed), len(pairs))
    return Comparison(test.verdict, improved, regressed, test.difference, test.low, test.high, test.p_value)
