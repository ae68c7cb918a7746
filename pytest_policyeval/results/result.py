"""The numbers of one evaluation. Gates and every report read them from here."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.base.formatting import counted, likely, number, percent, points
from pytest_policyeval.schema.episode_result import SIMULATION_PROBLEM, EpisodeResult
from pytest_policyeval.schema.metric_kinds import ALL, BUILT_IN_METRICS, FAILURES, MOTION, ROW_METRICS, SOLVED, Kind
from pytest_policyeval.schema.plan import SHARED, EvaluationPlan
from pytest_policyeval.schema.significance import LEVEL
from pytest_policyeval.stats.bootstrap import exact_mean, mean_interval
from pytest_policyeval.stats.intervals import rate_interval, wilson
from pytest_policyeval.stats.samples import Sample

from .copies import CopyFinder

NO_INTERVAL = (math.nan, math.nan)


@dataclass(frozen=True)
class Rate:
    """`count` of `n`, with its 95% interval. That is NaN after an early stop, as is the rate of 0 of 0."""

    count: int
    n: int
    rate: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.count:,} of {self.n:,} ({percent(self.rate)}{self._range})" if self.n else "0 of 0"

    @property
    def _range(self) -> str:
        return "" if math.isnan(self.low) else f", likely {likely(self.low, self.high)}"


def rate_of(count: int, n: int, stopped: bool = False) -> Rate:
    """An interval holds only for a number of episodes that was fixed beforehand."""
    low, high = NO_INTERVAL if stopped else wilson(count, n) if n else (0.0, 1.0)
    return Rate(count, n, count / n if n else math.nan, low, high)


def sample_rate(sample: Sample, stopped: bool = False) -> Rate:
    """Return the rate of values of 1 and 0. Its interval allows for episodes that share a seed."""
    present = sample.present
    rate = rate_of(int(present.sum()), len(present), stopped)
    if stopped or not sample.is_correlated:
        return rate
    low, high = rate_interval(sample)
    return replace(rate, low=low, high=high)


@dataclass(frozen=True)
class Mean:
    """The mean of `n` values, with a 95% bootstrap interval. `values` has one for each episode, NaN where absent."""

    values: NDArray[np.float64] = field(repr=False, compare=False)
    mean: float
    n: int
    better: str | None
    # The episodes that should have a value and have none.
    missing: tuple[int, ...] = field(repr=False)
    # A rate gets a rate's interval: a bootstrap of 50 yeses would have no width.
    yes_or_no: bool = field(default=False, repr=False)
    stopped: bool = field(default=False, repr=False)
    # How many evaluations ran each seed.
    _per_seed: int = field(default=1, repr=False)

    @cached_property
    def _interval(self) -> tuple[float, float]:
        if self.stopped:
            return NO_INTERVAL
        sample = Sample(self.values.reshape(self._per_seed, -1))
        return rate_interval(sample) if self.yes_or_no else mean_interval(sample)

    @property
    def low(self) -> float:
        return self._interval[0]

    @property
    def high(self) -> float:
        return self._interval[1]

    def __str__(self) -> str:
        spread = "in each of" if self.low == self.high else f"likely {number(self.low)} to {number(self.high)},"
        return f"{number(self.mean)} ({spread} {counted(self.n, 'episode')})"


@dataclass(frozen=True)
class Comparison:
    """The policy against the baseline, episode by episode. `improved` and `regressed` are episode numbers.

    `difference` is the policy's rate or mean minus the baseline's, over the `pairs` episodes in which both have one.
    """

    verdict: str
    improved: tuple[int, ...]
    regressed: tuple[int, ...]
    difference: float
    low: float
    high: float
    p_value: float
    pairs: int
    # For a metric: the policy's and the baseline's.
    means: tuple[float, ...] = ()
    # The one-sided level at which `worse` was tested. The interval's end on that side is at this level too.
    level: float = LEVEL
    # Whether the verdict is `better` or `worse` with no guarantee on its error rate.
    approximate: bool = False

    def __str__(self) -> str:
        p_value = "" if math.isnan(self.p_value) else f", p = {self.p_value:.2g}"
        caveat = ", approximate" if self.approximate else ""
        in_units = f"{self.difference:+.4g}, likely {self.low:+.4g} to {self.high:+.4g}"
        return (
            f"{in_units if self.means else points(self.difference, self.low, self.high)} "
            f"({len(self.improved):,} improved, {len(self.regressed):,} regressed{p_value}{caveat})"
        )


@dataclass(frozen=True)
class FailureGroup:
    """The failures that missed the same checks, worst first: the lowest reward, then the fewest steps."""

    missed: tuple[str, ...]
    rows: tuple[EpisodeResult, ...]

    @property
    def episodes(self) -> list[int]:
        return sorted(row.number for row in self.rows)


class Result:
    """One checkpoint's episodes. Those of a suite come one evaluation after another, equally many of each."""

    def __init__(
        self,
        rows: Sequence[EpisodeResult],
        rules: Sequence[str],
        stopped: bool = False,
        *,
        evaluations: int = 1,
        shared_seeds: bool = True,
    ) -> None:
        #: The episodes themselves decided how many there are.
        self.stopped = stopped
        self.evaluations = evaluations
        self.shared_seeds = shared_seeds
        # A rule with both checks and asserts is a check of its own only where an assert failed. It held elsewhere.
        asserted = [rule for rule in rules if any(rule in row.checks for row in rows)]
        self.rows = tuple(
            row
            if row.problem or all(rule in row.checks for rule in asserted)
            else replace(row, checks={**row.checks, **{rule: row.checks.get(rule, True) for rule in asserted}})
            for row in rows
        )
        self.success = self._share([row.success for row in rows])

    @cached_property
    def safe(self) -> Rate | None:
        return self._share([row.safe for row in self.rows])

    @cached_property
    def reach_avoid(self) -> Rate | None:
        # An episode that blew up as it started does not know that its task has a target.
        found = [row.metrics.get("reach_avoid") for row in self.rows]
        if all(value is None for value in found):
            return None
        return self._share([row.safe and value for row, value in zip(self.rows, found, strict=True)])

    def _share(self, values: Sequence[float | None]) -> Rate | None:
        """None unless every episode has an answer, which in a suite of unlike tasks may not be so."""
        if None in values:
            return None
        return self.rate([bool(value) for value in values])

    def rate(self, flags: ArrayLike) -> Rate:
        """Return the rate of a flag for each episode, which is NaN where the episode does not count."""
        return sample_rate(self._shaped(flags), self.stopped)

    def sample(self, values: ArrayLike, baseline: "Result | None" = None) -> Sample:
        """Return a value for each episode, or each pair of episodes, with the copies among them marked."""
        sample = self._shaped(values)
        sides = [self.rows] if baseline is None else [self.rows, baseline.rows]
        finder, seeds = CopyFinder(self.shared_seeds), sample.values.shape[1]
        copies = [
            finder.is_copy(place // seeds, rows, value)
            for place, (value, *rows) in enumerate(zip(sample.values.ravel().tolist(), *sides, strict=True))
        ]
        return replace(sample, copies=np.reshape(copies, sample.values.shape))

    def _shaped(self, values: ArrayLike) -> Sample:
        return Sample(np.asarray(values, np.float64).reshape(self.evaluations, -1), self.shared_seeds)

    @cached_property
    def checks(self) -> Mapping[str, Rate]:
        made = Counter(name for row in self.rows for name in row.checks)
        if self._per_seed > 1:
            return {name: self.rate([row.checks.get(name, math.nan) for row in self.rows]) for name in made}
        held = Counter(name for row in self.rows for name, value in row.checks.items() if value)
        return {name: rate_of(held[name], n, self.stopped) for name, n in made.items()}

    @property
    def _per_seed(self) -> int:
        return self.evaluations if self.shared_seeds else 1

    @cached_property
    def endings(self) -> Mapping[str, int]:
        return dict(Counter(row.ending for row in self.rows).most_common())

    @cached_property
    def metrics(self) -> Mapping[str, Mean]:
        """Those that some episode has: the built-in ones, then the rules' own."""
        kinds = dict(BUILT_IN_METRICS)
        for name, better in dict.fromkeys(pair for row in self.rows for pair in row.directions):
            if kinds.setdefault(name, Kind(better)).better != better:
                raise PolicyEvalError(f"the metric {name!r} is recorded with two values of better. Give it one.")
        present = {name for row in self.rows for name in row.metrics}
        present |= set(ROW_METRICS) if len(self.problems) < len(self.rows) else set()
        return {name: self._mean(name, kind) for name, kind in kinds.items() if name in present}

    def _mean(self, name: str, kind: Kind) -> Mean:
        def value(row: EpisodeResult) -> float:
            # The reward and length of an episode that blew up say nothing about the policy.
            return (
                (np.nan if row.problem else getattr(row, name))
                if name in ROW_METRICS
                else row.metrics.get(name, np.nan)
            )

        def expected(row: EpisodeResult) -> bool:
            unmeasured = "path_length_m" not in row.metrics
            return bool({ALL: True, SOLVED: row.success, FAILURES: not row.success, MOTION: unmeasured}[kind.of])

        values = list(map(value, self.rows))
        missing = tuple(place for place, row in enumerate(self.rows) if math.isnan(values[place]) and expected(row))
        array = np.array(values, np.float64)
        present = array[~np.isnan(array)]
        mean = exact_mean(present)
        return Mean(array, mean, len(present), kind.better, missing, kind.yes_or_no, self.stopped, self._per_seed)

    @cached_property
    def failure_groups(self) -> Sequence[FailureGroup]:
        """The largest first."""
        groups: dict[frozenset[str], list[EpisodeResult]] = {}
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
    def problems(self) -> Sequence[EpisodeResult]:
        return [row for row in self.rows if row.problem]

    @cached_property
    def clipped(self) -> float:
        """The share of steps on which the action had to be clipped to the task's bounds."""
        return sum(row.clipped_steps for row in self.rows) / max(1, sum(row.steps for row in self.rows))

    @cached_property
    def distinct_episodes(self) -> int:
        return len({row.digest for row in self.rows})


def pooled(results: Sequence[Result], plan: EvaluationPlan) -> Result:
    """Evaluations that stopped early give the episodes that all of them ran, so that each weighs the same.

    `plan` is that of any of them.
    """
    if len(results) == 1:
        return results[0]
    shared = min(len(result.rows) for result in results)
    rows = [row for result in results for row in result.rows[:shared]]
    stopped = any(result.stopped for result in results)
    return Result(rows, plan.rules, stopped, evaluations=len(results), shared_seeds=plan.seeding == SHARED)
