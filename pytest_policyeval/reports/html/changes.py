"""This module says how each check and metric changed from the baseline, and whether the change is clear.

It uses the paired tests that gates use, at the evaluation's own significance level.
"""

import math
from dataclasses import dataclass

import numpy as np

from pytest_policyeval.base.formatting import number, points
from pytest_policyeval.reports.wording import shown_metrics
from pytest_policyeval.results.comparison import are_paired, metric_verdict
from pytest_policyeval.results.result import Result
from pytest_policyeval.results.summary import EvaluationSummary
from pytest_policyeval.schema.bounds import Bounds
from pytest_policyeval.schema.metric_kinds import BUILT_IN_METRICS, HIGHER
from pytest_policyeval.stats.bootstrap import exact_mean
from pytest_policyeval.stats.paired.choice import compare_gains
from pytest_policyeval.stats.paired.mcnemar import BETTER, WORSE
from pytest_policyeval.stats.samples import Floats

# The test of a mean resamples every pair 10,000 times, which for more pairs would hold up the report.
_MOST_PAIRS_TESTED = 10_000
# The sums of larger values could overflow.
_LARGEST_VALUE = 1e150


@dataclass(frozen=True)
class Change:
    """A change is the policy's rate or mean minus the baseline's, in the episodes where both have a value.

    Attributes:
        difference: The change, as a share for a check and in the metric's units for a metric.
        amount: The same as text.
        pairs: The number of episodes in which both sides have a value.
        direction: "better" or "worse", or None if there is no change or neither way is known to be better.
        tested: Whether a paired test was made.
        clear: Whether that test found the change to be beyond chance.
        approximate: Whether that finding has no guarantee on its error rate.
    """

    difference: float
    amount: str
    pairs: int
    direction: str | None
    tested: bool = False
    clear: bool = False
    approximate: bool = False

    @property
    def words(self) -> str:
        """The direction and how sure it is, in the words that the page's legend explains."""
        if self.direction is None:
            return ""
        if not self.tested:
            return f"{self.direction}, not tested"
        if not self.clear:
            return f"maybe {self.direction}"
        if self.approximate:
            return f"clearly {self.direction}*"
        return f"clearly {self.direction}"


@dataclass(frozen=True)
class Changes:
    """These are one evaluation's changes by name. A name is absent if no episode has it on both sides."""

    checks: dict[str, Change]
    metrics: dict[str, Change]

    def worse(self, clear: bool) -> list[str]:
        """Return the names of what changed for the worse, either clearly or not."""
        changes = [*self.checks.items(), *self.metrics.items()]
        names = [name for name, change in changes if change.direction == WORSE and change.clear == clear]
        return list(dict.fromkeys(names))


def changes_from_baseline(evaluation: EvaluationSummary) -> Changes:
    """Return the change in each check, in each metric that the page shows, and in the safe rate."""
    changes = Changes({}, {})
    policy, baseline = evaluation.policy, evaluation.baseline
    if baseline is None:
        return changes
    for name in evaluation.check_names:
        if change := _check_change(name, policy, baseline, evaluation.level):
            changes.checks[name] = change
    for name in [*shown_metrics(evaluation), "safe"]:
        if change := _metric_change(name, policy, baseline, evaluation.level):
            changes.metrics[name] = change
    return changes


def _check_change(name: str, policy: Result, baseline: Result, level: float) -> Change | None:
    gains = _check_values(policy, name) - _check_values(baseline, name)
    present = gains[~np.isnan(gains)]
    if len(present) == 0:
        return None
    difference = exact_mean(present)
    amount = points(difference, math.nan, math.nan)
    direction = _direction(difference, HIGHER)
    # A test is valid only for a number of episodes that was fixed beforehand.
    if direction is None or policy.stopped:
        return Change(difference, amount, len(present), direction)
    test = compare_gains(policy.sample(gains, baseline), 1.0, yes_or_no=True, worse_level=level)
    approximate = test.approximate or not are_paired(policy, baseline)
    clear = test.verdict == direction
    return Change(difference, amount, len(present), direction, tested=True, clear=clear, approximate=approximate)


def _check_values(result: Result, name: str) -> Floats:
    """Return 1 where the check held, 0 where it did not, and NaN where it was not made."""
    return np.array([row.checks.get(name, math.nan) for row in result.rows], np.float64)


def _metric_change(name: str, policy: Result, baseline: Result, level: float) -> Change | None:
    if name not in policy.metrics or name not in baseline.metrics:
        return None
    new, old = policy.metrics[name], baseline.metrics[name]
    both = ~np.isnan(new.values) & ~np.isnan(old.values)
    pairs = int(both.sum())
    if pairs == 0:
        return None
    difference = exact_mean(new.values[both]) - exact_mean(old.values[both])
    amount = _signed(difference)
    if name == "safe":
        amount = points(difference, math.nan, math.nan)
    direction = _direction(difference, new.better)
    largest = np.abs([new.values[both], old.values[both]]).max()
    if direction is None or policy.stopped or pairs > _MOST_PAIRS_TESTED or largest > _LARGEST_VALUE:
        return Change(difference, amount, pairs, direction)

    verdict, approximate = metric_verdict(name, policy, baseline, _bounds(name, policy, baseline), level)
    clear = verdict == direction
    return Change(difference, amount, pairs, direction, tested=True, clear=clear, approximate=approximate)


def _bounds(name: str, policy: Result, baseline: Result) -> Bounds:
    """Return a metric's bounds. Those from a rule count only if every episode states the same."""
    if name in BUILT_IN_METRICS:
        return BUILT_IN_METRICS[name].bounds
    stated = set()
    for row in (*policy.rows, *baseline.rows):
        if name in row.metrics:
            by_metric = {metric: Bounds(low, high) for metric, low, high in row.bounds}
            stated.add(by_metric.get(name, Bounds()))
    if len(stated) == 1:
        return stated.pop()
    return Bounds()


def _direction(difference: float, better: str | None) -> str | None:
    if difference == 0 or better is None:
        return None
    if (difference > 0) == (better == HIGHER):
        return BETTER
    return WORSE


def _signed(value: float) -> str:
    if value > 0:
        return f"+{number(value)}"
    return number(value)
