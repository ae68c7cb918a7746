"""The rates and means of one checkpoint's episodes. Gates and all reports read them from here."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import zip_longest

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.base.formatting import counted, likely, number, percent
from pytest_policyeval.schema.episode_result import SIMULATION_PROBLEM, EpisodeResult
from pytest_policyeval.schema.metric_kinds import (
    ALL,
    BUILT_IN_METRICS,
    FAILURES,
    MOTION,
    ROW_METRICS,
    SOLVED,
    MetricKind,
)
from pytest_policyeval.schema.plan import SHARED, EvaluationPlan
from pytest_policyeval.stats.bootstrap import exact_mean, mean_interval
from pytest_policyeval.stats.intervals import rate_interval, wilson
from pytest_policyeval.stats.samples import Sample

from .copies import CopyFinder

NO_INTERVAL = (math.nan, math.nan)


@dataclass(frozen=True)
class Rate:
    """How often something held, with its 95% confidence interval.

    Attributes:
        count: The number of episodes in which it held.
        n: The number of episodes that count.
        rate: `count / n`, from 0 to 1. It is NaN if `n` is 0.
        low: The lower end of the interval, or NaN after an early stop.
        high: The upper end of the interval, or NaN after an early stop.
    """

    count: int
    n: int
    rate: float
    low: float
    high: float

    def __str__(self) -> str:
        if self.n == 0:
            return "0 of 0"
        return f"{self.count:,} of {self.n:,} ({percent(self.rate)}{self._range})"

    @property
    def _range(self) -> str:
        """The confidence interval as a clause that follows the rate, or nothing if there is none."""
        if math.isnan(self.low):
            return ""
        return f", likely {likely(self.low, self.high)}"


def rate_of(count: int, n: int, stopped: bool = False) -> Rate:
    """Return the rate of `count` in `n` independent episodes."""
    if stopped:
        # An interval is valid only for a number of episodes that was fixed beforehand.
        low, high = NO_INTERVAL
    elif n == 0:
        low, high = 0.0, 1.0
    else:
        low, high = wilson(count, n)
    rate = count / n if n else math.nan
    return Rate(count, n, rate, low, high)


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
    """The mean of a metric, with its 95% confidence interval from `low` to `high`.

    Attributes:
        values: The value in each episode, in the metric's units, or NaN where it is absent.
        mean: The mean of the values that are present.
        n: The number of values that are present.
        better: "higher", "lower", or None if that is not known.
        missing: The episodes that should have a value and have none.
        yes_or_no: Whether the metric is a rate. It then gets a rate's interval, because a
            bootstrap of 50 successes would have no width.
        stopped: Whether the evaluation stopped early. The interval is then NaN.
    """

    values: NDArray[np.float64] = field(repr=False, compare=False)
    mean: float
    n: int
    better: str | None
    missing: tuple[int, ...] = field(repr=False)
    yes_or_no: bool = field(default=False, repr=False)
    stopped: bool = field(default=False, repr=False)
    # How many evaluations ran each seed.
    _per_seed: int = field(default=1, repr=False)

    @cached_property
    def _interval(self) -> tuple[float, float]:
        if self.stopped:
            return NO_INTERVAL
        sample = Sample(self.values.reshape(self._per_seed, -1))
        if self.yes_or_no:
            return rate_interval(sample)
        return mean_interval(sample)

    @property
    def low(self) -> float:
        """The lower end of the confidence interval."""
        return self._interval[0]

    @property
    def high(self) -> float:
        """The upper end of the confidence interval."""
        return self._interval[1]

    def __str__(self) -> str:
        episodes = counted(self.n, "episode")
        if self.low == self.high:
            return f"{number(self.mean)} (in each of {episodes})"
        return f"{number(self.mean)} (likely {number(self.low)} to {number(self.high)}, {episodes})"


@dataclass(frozen=True)
class FailureGroup:
    """The failures that missed the same checks.

    Attributes:
        missed: The names of those checks.
        rows: The episodes, worst first: by the lowest reward, then the fewest steps.
    """

    missed: tuple[str, ...]
    rows: tuple[EpisodeResult, ...]

    @property
    def episodes(self) -> list[int]:
        return sorted(row.number for row in self.rows)


class Result:
    """One checkpoint's episodes, and the numbers that follow from them.

    Args:
        rows: The episodes. Those of a suite come one evaluation after another, equally many of each.
        rules: The names of the success rules.
        stopped: Whether an early stop decided how many episodes there are.
        evaluations: How many evaluations the rows come from.
        shared_seeds: Whether those evaluations ran the same seeds.
    """

    def __init__(
        self,
        rows: Sequence[EpisodeResult],
        rules: Sequence[str],
        stopped: bool = False,
        *,
        evaluations: int = 1,
        shared_seeds: bool = True,
    ) -> None:
        self.stopped = stopped
        self.evaluations = evaluations
        self.shared_seeds = shared_seeds
        rule_checks = [rule for rule in rules if any(rule in row.checks for row in rows)]
        self.rows = tuple(_with_rule_checks(row, rule_checks) for row in rows)
        self.success = self._rate_if_complete([row.success for row in rows])

    @cached_property
    def safe(self) -> Rate | None:
        """The rate of episodes that stayed safe, or None without margins."""
        return self._rate_if_complete([row.safe for row in self.rows])

    @cached_property
    def reach_avoid(self) -> Rate | None:
        """The rate of episodes that stayed safe and reached the target, or None without a target."""
        # An episode with a simulation problem at its start does not know that its task has a target.
        values = [row.metrics.get("reach_avoid") for row in self.rows]
        if all(value is None for value in values):
            return None
        flags = [row.safe and value for row, value in zip(self.rows, values, strict=True)]
        return self._rate_if_complete(flags)

    def _rate_if_complete(self, values: Sequence[float | None]) -> Rate | None:
        """Return None unless every episode has a value. In a suite, some tasks may have none."""
        if None in values:
            return None
        return self.rate([bool(value) for value in values])

    def rate(self, flags: ArrayLike) -> Rate:
        """Return the rate of a flag for each episode. A NaN marks an episode that does not count."""
        return sample_rate(self._shaped(flags), self.stopped)

    def sample(self, values: ArrayLike, baseline: "Result | None" = None) -> Sample:
        """Return a sample of a value for each episode, or each pair, with the copies marked."""
        sample = self._shaped(values)
        sides = [self.rows]
        if baseline is not None:
            sides.append(baseline.rows)
        finder = CopyFinder(self.shared_seeds)
        episodes_each = sample.values.shape[1]
        flat_values = sample.values.ravel().tolist()
        copies = []
        for index, (value, *rows) in enumerate(zip(flat_values, *sides, strict=True)):
            copies.append(finder.is_copy(index // episodes_each, rows, value))
        return replace(sample, copies=np.reshape(copies, sample.values.shape))

    def _shaped(self, values: ArrayLike) -> Sample:
        by_evaluation = np.asarray(values, np.float64).reshape(self.evaluations, -1)
        return Sample(by_evaluation, self.shared_seeds)

    @cached_property
    def checks(self) -> Mapping[str, Rate]:
        """How often each check held, among the episodes in which a rule made it."""
        made = Counter(name for row in self.rows for name in row.checks)
        if self._per_seed > 1:
            return {name: self._check_rate(name) for name in made}
        held = Counter(name for row in self.rows for name, value in row.checks.items() if value)
        return {name: rate_of(held[name], n, self.stopped) for name, n in made.items()}

    def _check_rate(self, name: str) -> Rate:
        return self.rate([row.checks.get(name, math.nan) for row in self.rows])

    @property
    def _per_seed(self) -> int:
        """How many evaluations ran each seed."""
        if self.shared_seeds:
            return self.evaluations
        return 1

    @cached_property
    def endings(self) -> Mapping[str, int]:
        """How many episodes had each ending, the most common first."""
        return dict(Counter(row.ending for row in self.rows).most_common())

    @cached_property
    def metrics(self) -> Mapping[str, Mean]:
        """The metrics that some episode has: the built-in ones, then the rules' own."""
        kinds = dict(BUILT_IN_METRICS)
        directions = dict.fromkeys(pair for row in self.rows for pair in row.directions)
        for name, better in directions:
            kind = kinds.setdefault(name, MetricKind(better))
            if kind.better != better:
                raise PolicyEvalError(f"the metric {name!r} is recorded with two values of better. Give it one.")
        present = {name for row in self.rows for name in row.metrics}
        if len(self.problems) < len(self.rows):
            present.update(ROW_METRICS)
        return {name: self._mean(name, kind) for name, kind in kinds.items() if name in present}

    def _mean(self, name: str, kind: MetricKind) -> Mean:
        values = np.array([_metric_value(row, name) for row in self.rows], np.float64)
        is_absent = np.isnan(values)
        absent = np.flatnonzero(is_absent).tolist()
        present = values[~is_absent]
        return Mean(
            values=values,
            mean=exact_mean(present),
            n=len(present),
            better=kind.better,
            missing=tuple(index for index in absent if _should_have(self.rows[index], kind)),
            yes_or_no=kind.yes_or_no,
            stopped=self.stopped,
            _per_seed=self._per_seed,
        )

    @cached_property
    def failure_groups(self) -> Sequence[FailureGroup]:
        """The failures, grouped by the checks that they missed. The largest group is first."""
        by_missed: dict[frozenset[str], list[EpisodeResult]] = {}
        for row in self.rows:
            if row.success is False:
                by_missed.setdefault(frozenset(row.missed), []).append(row)
        groups = []
        for rows in sorted(by_missed.values(), key=len, reverse=True):
            missed = rows[0].missed or (SIMULATION_PROBLEM,)
            worst_first = sorted(rows, key=lambda row: (row.total_reward, row.steps))
            groups.append(FailureGroup(missed, tuple(worst_first)))
        return groups

    @cached_property
    def problems(self) -> Sequence[EpisodeResult]:
        """The episodes that had a simulation problem."""
        return [row for row in self.rows if row.problem]

    @cached_property
    def clipped(self) -> float:
        """The share of steps on which the action had to be clipped to the task's bounds."""
        steps = sum(row.steps for row in self.rows)
        return sum(row.clipped_steps for row in self.rows) / max(1, steps)

    @cached_property
    def distinct_episodes(self) -> int:
        return len({row.digest for row in self.rows})


def interleaved_failures(result: Result) -> list[EpisodeResult]:
    """Return the worst failure of each kind, then the second worst of each, and so on."""
    ranks = zip_longest(*(group.rows for group in result.failure_groups))
    return [row for rank in ranks for row in rank if row is not None]


def pooled(results: Sequence[Result], plan: EvaluationPlan) -> Result:
    """Pool the results of a suite's evaluations.

    After an early stop, only the episodes that all of them ran count, so that each weighs the same.

    Args:
        results: One checkpoint's result in each evaluation.
        plan: The plan of any of the evaluations.
    """
    if len(results) == 1:
        return results[0]
    episodes_each = min(len(result.rows) for result in results)
    rows = [row for result in results for row in result.rows[:episodes_each]]
    stopped = any(result.stopped for result in results)
    return Result(rows, plan.rules, stopped, evaluations=len(results), shared_seeds=plan.seeding == SHARED)


def _with_rule_checks(row: EpisodeResult, rule_checks: Sequence[str]) -> EpisodeResult:
    """Fill in the checks that are named after rules.

    A rule with both checks and asserts is recorded under its own name only in the episodes where
    an assert failed. In the others, it held.
    """
    if row.problem or all(rule in row.checks for rule in rule_checks):
        return row
    checks = dict(row.checks)
    for rule in rule_checks:
        checks.setdefault(rule, True)
    return replace(row, checks=checks)


def _metric_value(row: EpisodeResult, name: str) -> float:
    if name not in ROW_METRICS:
        return row.metrics.get(name, math.nan)
    if row.problem:
        # After a simulation problem, the reward and the length say nothing about the policy.
        return math.nan
    value: float = getattr(row, name)
    return value


def _should_have(row: EpisodeResult, kind: MetricKind) -> bool:
    """Return whether an episode that lacks a metric of this kind counts as missing it."""
    # A motion metric may be undefined for a valid trajectory. It is missing only without one.
    has_trajectory = "path_length_m" in row.metrics
    by_kind = {ALL: True, SOLVED: row.success, FAILURES: not row.success, MOTION: not has_trajectory}
    return bool(by_kind[kind.of])
