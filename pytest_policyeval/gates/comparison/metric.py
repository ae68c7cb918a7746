"""Gates on the policy's metric against the baseline's."""

import numpy as np

from pytest_policyeval.base.formatting import counted, number
from pytest_policyeval.gates.metric.bounds import known_bounds, looks_like_a_rate
from pytest_policyeval.gates.metric.gate import metrics_of
from pytest_policyeval.gates.metric.proofs import (
    FEWEST_TO_APPROXIMATE,
    TAKEN_AS_A_RATE,
    count_units,
    episodes_to_approximate,
    too_few_units,
)
from pytest_policyeval.gates.pool import FAILED, PASSED, EpisodePool, Verdict
from pytest_policyeval.gates.undecided import about_copies, about_seeds, advice
from pytest_policyeval.results.comparison import compare_metric, metric_gains
from pytest_policyeval.results.result import Comparison
from pytest_policyeval.schema.bounds import Bounds
from pytest_policyeval.schema.metric_kinds import HIGHER, SHARE
from pytest_policyeval.stats.paired.choice import are_all_equal
from pytest_policyeval.stats.paired.mcnemar import BETTER, WORSE
from pytest_policyeval.stats.sample_size import episodes_for_bet
from pytest_policyeval.stats.samples import Sample

from .success import episodes_for_changes
from .wording import baseline_of, beyond, gate_level, refuse_repeats, refuse_too_few, stated, within

_GIVE_BOUNDS = "For a guarantee, give the values that the metric can take, as bounds=(low,high)."


def compare_on_metric(pool: EpisodePool, metric: str) -> Comparison:
    return _compare(pool, metric, _bounds(pool, metric, Bounds()))


def gate_metric_comparison(
    pool: EpisodePool, asked: str, metric: str, tolerance: float | None, given: Bounds
) -> Verdict:
    """`asked` is what the gate looks for: it fails on `worse`, or passes on `better`."""
    baseline, level = baseline_of(pool), gate_level(pool, asked, tolerance)
    refuse_too_few(pool.size, "", level)
    if metric not in pool.result.metrics and metric in baseline.result.metrics:
        if metric == "safe_failure" and asked == WORSE and all(row.success for row in pool.result.rows):
            return Verdict(PASSED, f"{pool.label} never failed, so its safe_failure cannot be worse.")
        return Verdict(FAILED, f"No episode of {pool.label} has {metric}, and some of {baseline.label} do.")
    refuse_repeats(pool, pool.all_seen(), tolerance, level)
    bounds = _bounds(pool, metric, given)
    taken_as_rate = bounds.span is None and tolerance is not None and tolerance < 1 and _is_two_valued(pool, metric)
    comparison = _compare(pool, metric, SHARE if taken_as_rate else bounds)
    refuse_too_few(comparison.pairs, f" in which both sides have {metric}", level)
    sides = f"{metric} {' against '.join(map(number, comparison.means))} in {counted(comparison.pairs, 'episode')}"
    message = stated(pool, asked, comparison, sides)
    if missing := pool.result.metrics[metric].missing:
        return Verdict(
            FAILED, f"{message} But {metric} is missing in {pool.listed(missing)}, which could hide a regression."
        )
    gains = metric_gains(metric, pool.result, baseline.result)
    # The largest loss that the interval leaves possible.
    loss = -comparison.low if pool.result.metrics[metric].better == HIGHER else comparison.high
    if tolerance is None:
        return _without_tolerance(asked, metric, comparison, gains, bounds, loss, message)
    in_units = f"{tolerance:g} in {metric}"
    message += about_copies(gains)
    if bounds.span is not None:
        if loss < tolerance:
            return within(message, in_units)
        more = advice(pool, gains, episodes_for_bet(gains, -bounds.span, -tolerance))
        return beyond(comparison.verdict, message, in_units, more)
    assumption = TAKEN_AS_A_RATE if taken_as_rate else "the metric has no known bounds on both sides"
    caveat = f"That is approximate: {assumption}. A rare extreme value would not show. {_GIVE_BOUNDS}"
    obstacle = "" if taken_as_rate else _obstacle(gains, comparison)
    if loss < tolerance and not obstacle:
        note = f"Any loss is likely less than {in_units}. {caveat}"
        return Verdict(PASSED, f"{note} {message}", note=note)
    if taken_as_rate:
        needed = episodes_for_changes(gains, tolerance)
    else:
        needed = None if are_all_equal(gains) else episodes_to_approximate(gains, -tolerance)
    return beyond(comparison.verdict, f"{message} {caveat}{obstacle}", in_units, advice(pool, gains, needed))


def _without_tolerance(
    asked: str, metric: str, comparison: Comparison, gains: Sample, bounds: Bounds, loss: float, message: str
) -> Verdict:
    caveat = ""
    if comparison.approximate:
        caveat = (
            f" That it is {comparison.verdict} is approximate: the test is exact for an unchanged policy, but not for "
            f"another with the same mean.{' ' + _GIVE_BOUNDS if bounds.span is None else ''}{about_seeds(gains)}"
        )
    if comparison.verdict == BETTER:
        return Verdict(PASSED, message + caveat, note=caveat.strip())
    if comparison.verdict == WORSE:
        return Verdict(FAILED, message + caveat)
    if asked == BETTER:
        return Verdict(FAILED, message + about_copies(gains) + about_seeds(gains))
    note = ""
    if loss > 0:
        note = f"Its {metric} could be worse by up to {number(loss)}."
        if bounds.span is None:
            note += " That is approximate without bounds=(low,high)."
    return Verdict(PASSED, f"{message} {note}".strip(), note=note)


def _obstacle(gains: Sample, comparison: Comparison) -> str:
    """Return why an interval that rests on the differences' own spread cannot be believed, after a space."""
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
        # Looking it up explains an unknown name.
        metrics_of(side)[metric]
    return known_bounds(metric, given, *sides)


def _compare(pool: EpisodePool, metric: str, bounds: Bounds) -> Comparison:
    return compare_metric(metric, pool.result, baseline_of(pool).result, bounds, pool.level)


def _is_two_valued(pool: EpisodePool, metric: str) -> bool:
    sides = (pool, baseline_of(pool))
    return looks_like_a_rate(np.concatenate([side.result.metrics[metric].values for side in sides]))
