"""Gates on the policy's metric against the baseline's."""

from dataclasses import dataclass

import numpy as np

from pytest_policyeval.base.formatting import counted, number
from pytest_policyeval.gates.metric.bounds import known_bounds, looks_like_a_rate
from pytest_policyeval.gates.metric.gate import metrics_of
from pytest_policyeval.gates.metric.proofs import (
    FEWEST_TO_APPROXIMATE,
    GIVE_BOUNDS,
    TAKEN_AS_A_RATE,
    approximation_caveat,
    count_units,
    episodes_to_approximate,
    too_few_units,
)
from pytest_policyeval.gates.pool import FAILED, PASSED, EpisodePool, Verdict
from pytest_policyeval.gates.undecided import about_copies, about_seeds, advice
from pytest_policyeval.results.comparison import Comparison, compare_metric, metric_gains
from pytest_policyeval.schema.bounds import Bounds
from pytest_policyeval.schema.metric_kinds import HIGHER, SHARE
from pytest_policyeval.stats.paired.choice import are_all_equal
from pytest_policyeval.stats.paired.mcnemar import BETTER, WORSE
from pytest_policyeval.stats.sample_size import episodes_for_bet
from pytest_policyeval.stats.samples import Sample

from .success import episodes_for_changes
from .wording import (
    baseline_of,
    describe_comparison,
    gate_level,
    refuse_copied_pairs,
    refuse_too_few,
    tolerance_met,
    tolerance_not_met,
)


@dataclass(frozen=True)
class _MetricComparison:
    """What the comparison of one metric found."""

    metric: str
    comparison: Comparison
    gains: Sample
    # The largest loss that the confidence interval leaves possible, in the metric's units.
    possible_loss: float
    message: str


def compare_on_metric(pool: EpisodePool, metric: str) -> Comparison:
    """Compare the two sides' means of a metric."""
    return _compare(pool, metric, _bounds(pool, metric, Bounds()))


def gate_metric_comparison(
    pool: EpisodePool, asked: str, metric: str, tolerance: float | None, given: Bounds
) -> Verdict:
    """Judge the policy's mean of a metric against the baseline's.

    Args:
        pool: The policy's episodes.
        asked: WORSE for a gate that fails on `worse`, or BETTER for one that passes only on `better`.
        metric: The metric's name.
        tolerance: If given, the gate passes only when any loss is shown to be less than this, in
            the metric's units.
        given: The bounds that the gate was given.
    """
    baseline = baseline_of(pool)
    level = gate_level(pool, asked, tolerance)
    refuse_too_few(pool.size, "", level)
    if metric not in pool.result.metrics and metric in baseline.result.metrics:
        return _only_baseline_has(pool, asked, metric)
    refuse_copied_pairs(pool, pool.all_pairs(), tolerance, level)

    bounds = _bounds(pool, metric, given)
    taken_as_rate = bounds.span is None and _tolerance_fits_a_rate(pool, metric, tolerance)
    comparison = _compare(pool, metric, SHARE if taken_as_rate else bounds)
    refuse_too_few(comparison.pairs, f" in which both sides have {metric}", level)
    means = " against ".join(map(number, comparison.means))
    totals = f"{metric} {means} in {counted(comparison.pairs, 'episode')}"
    message = describe_comparison(pool, asked, comparison, totals)
    mean = pool.result.metrics[metric]
    if mean.missing:
        missing = pool.listed(mean.missing)
        return Verdict(FAILED, f"{message} But {metric} is missing in {missing}, which could hide a regression.")

    gains = metric_gains(metric, pool.result, baseline.result)
    possible_loss = -comparison.low if mean.better == HIGHER else comparison.high
    evidence = _MetricComparison(metric, comparison, gains, possible_loss, message)
    if tolerance is None:
        return _without_tolerance(evidence, asked, is_bounded=bounds.span is not None)
    if bounds.span is not None:
        return _exact_tolerance(pool, evidence, tolerance, bounds.span)
    return _approximate_tolerance(pool, evidence, tolerance, taken_as_rate)


def _only_baseline_has(pool: EpisodePool, asked: str, metric: str) -> Verdict:
    never_failed = all(row.success for row in pool.result.rows)
    if metric == "safe_failure" and asked == WORSE and never_failed:
        return Verdict(PASSED, f"{pool.label} never failed, so its safe_failure cannot be worse.")
    baseline = baseline_of(pool)
    return Verdict(FAILED, f"No episode of {pool.label} has {metric}, and some of {baseline.label} do.")


def _exact_tolerance(pool: EpisodePool, evidence: _MetricComparison, tolerance: float, span: float) -> Verdict:
    """Judge a tolerance on a metric whose bounds are `span` apart."""
    gains = evidence.gains
    amount = f"{tolerance:g} in {evidence.metric}"
    message = evidence.message + about_copies(gains)
    if evidence.possible_loss < tolerance:
        return tolerance_met(message, amount, paired=evidence.comparison.paired)
    hint = advice(pool, gains, episodes_for_bet(gains, -span, -tolerance))
    return tolerance_not_met(evidence.comparison.verdict, message, amount, hint)


def _approximate_tolerance(
    pool: EpisodePool, evidence: _MetricComparison, tolerance: float, taken_as_rate: bool
) -> Verdict:
    """Judge a tolerance on a metric that lacks a bound."""
    gains = evidence.gains
    amount = f"{tolerance:g} in {evidence.metric}"
    message = evidence.message + about_copies(gains)
    if taken_as_rate:
        assumption = TAKEN_AS_A_RATE
        obstacle = ""
    else:
        assumption = "the metric has no known bounds on both sides"
        obstacle = _obstacle(gains, evidence.comparison)
    caveat = approximation_caveat(assumption)
    if evidence.possible_loss < tolerance and not obstacle:
        note = f"Any loss is likely less than {amount}. {caveat}"
        return Verdict(PASSED, f"{note} {message}", note=note)

    if taken_as_rate:
        needed = episodes_for_changes(gains, tolerance)
    elif are_all_equal(gains):
        needed = None
    else:
        needed = episodes_to_approximate(gains, -tolerance)
    message += f" {caveat}{obstacle}"
    return tolerance_not_met(evidence.comparison.verdict, message, amount, advice(pool, gains, needed))


def _without_tolerance(evidence: _MetricComparison, asked: str, is_bounded: bool) -> Verdict:
    verdict = evidence.comparison.verdict
    message = evidence.message
    caveat = ""
    if evidence.comparison.approximate:
        caveat = (
            f" That it is {verdict} is approximate: the test is exact for an unchanged policy, "
            "but not for another with the same mean."
        )
        if not is_bounded:
            caveat += f" {GIVE_BOUNDS}"
        caveat += about_seeds(evidence.gains)
    if verdict == BETTER:
        return Verdict(PASSED, message + caveat, note=caveat.strip())
    if verdict == WORSE:
        return Verdict(FAILED, message + caveat)
    if asked == BETTER:
        return Verdict(FAILED, message + about_copies(evidence.gains) + about_seeds(evidence.gains))
    note = ""
    if evidence.possible_loss > 0:
        note = f"Its {evidence.metric} could be worse by up to {number(evidence.possible_loss)}."
        if not is_bounded:
            note += " That is approximate without bounds=(low,high)."
    return Verdict(PASSED, f"{message} {note}".strip(), note=note)


def _obstacle(gains: Sample, comparison: Comparison) -> str:
    """Say why an interval from the observed variance is unreliable, with a space before it."""
    if comparison.verdict == BETTER:
        return ""
    if are_all_equal(gains):
        return " The differences are all equal, so they say nothing of their spread."
    if count_units(gains) < FEWEST_TO_APPROXIMATE:
        return f" {too_few_units(gains)}"
    return ""


def _bounds(pool: EpisodePool, metric: str, given: Bounds) -> Bounds:
    sides = (pool, baseline_of(pool))
    for side in sides:
        # An unknown name raises an error that lists the known ones.
        metrics_of(side)[metric]
    return known_bounds(metric, given, *sides)


def _compare(pool: EpisodePool, metric: str, bounds: Bounds) -> Comparison:
    return compare_metric(metric, pool.result, baseline_of(pool).result, bounds, pool.level)


def _tolerance_fits_a_rate(pool: EpisodePool, metric: str, tolerance: float | None) -> bool:
    """Return whether there is a tolerance below 1, and both sides' values are all 0 or 1."""
    if tolerance is None or tolerance >= 1:
        return False
    sides = (pool, baseline_of(pool))
    return looks_like_a_rate(np.concatenate([side.result.metrics[metric].values for side in sides]))
