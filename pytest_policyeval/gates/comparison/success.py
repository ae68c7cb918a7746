"""Gates on the policy's success against the baseline's."""

import math
import numbers
from collections.abc import Sequence
from itertools import tee

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.base.formatting import counted, in_points, possible_drop
from pytest_policyeval.gates.pool import FAILED, PASSED, EpisodePool, Pair, Verdict
from pytest_policyeval.gates.undecided import about_copies, about_seeds, advice
from pytest_policyeval.results.comparison import WORSE_ON_COPIES, compare_success, success_gains, why_approximate
from pytest_policyeval.results.result import Comparison
from pytest_policyeval.stats.paired.mcnemar import BETTER, NO_CLEAR_DIFFERENCE, WORSE
from pytest_policyeval.stats.sample_size import episodes_for_bet, episodes_for_tolerance
from pytest_policyeval.stats.samples import Sample
from pytest_policyeval.stats.sequential.evaluation import WITHIN_TOLERANCE, follow_pairs
from pytest_policyeval.stats.sequential.suite import follow_suite_pairs

from .wording import (
    baseline_of,
    beyond,
    gate_level,
    refuse_repeats,
    refuse_too_few,
    regressions,
    relation,
    stated,
    within,
)


def compare_on_success(pool: EpisodePool) -> Comparison:
    baseline = baseline_of(pool)
    if pool.result.success is None:
        raise pool.unjudged()
    return compare_success(pool.result, baseline.result, pool.plans)


def check_tolerance(tolerance: object, metric: str | None) -> None:
    most = 1 if metric is None else math.inf
    if isinstance(tolerance, bool) or not isinstance(tolerance, numbers.Real) or not 0 < float(tolerance) < most:
        units = "above 0 and below 1, such as 0.05 for 5 points" if metric is None else f"above 0, in {metric}'s units"
        raise PolicyEvalError(f"a tolerance must be a number {units}, not {tolerance!r}.")


def gate_success(pool: EpisodePool, asked: str, tolerance: float | None) -> Verdict:
    """`asked` is what the gate looks for: it fails on `worse`, or passes on `better`."""
    baseline_of(pool)
    level = gate_level(pool, asked, tolerance)
    refuse_too_few(pool.size, "", level)
    if pool.stops_early and (verdict := _follow(pool, asked, tolerance, level)):
        return verdict
    comparison, seen = compare_on_success(pool), pool.all_seen()
    _refuse_hopeless(pool, seen)
    refuse_repeats(pool, seen, tolerance, level)
    message = stated(pool, asked, comparison, _sides(seen))
    if comparison.approximate:
        message += f" {why_approximate(pool.result)}"
    if tolerance is not None:
        if comparison.low > -tolerance:
            return within(message, in_points(tolerance))
        return _beyond(pool, comparison.verdict, message, tolerance)
    if comparison.verdict == BETTER:
        return Verdict(PASSED, message)
    if comparison.verdict == WORSE:
        return Verdict(FAILED, message)
    if asked == BETTER:
        return _not_shown_better(pool, message)
    # Reports say this themselves, so it is no note.
    return Verdict(PASSED, f"{message} {possible_drop(comparison.low)}")


def _follow(pool: EpisodePool, asked: str, tolerance: float | None, level: float) -> Verdict | None:
    """Run the sequential test. Returns None for a suite that reaches its horizon, where the fixed test decides."""

    def change(each: Pair) -> int:
        if each.row.success is None:
            raise pool.unjudged()
        return _change(each)

    seen: list[Pair] = []
    readings = pool.readings(seen, change, paired=True)
    if pool.is_pooled:
        verdict = follow_suite_pairs(pool.rounds_before_horizon(readings), pool.level, tolerance)
        if verdict == NO_CLEAR_DIFFERENCE:
            return None
    else:
        for_changes, for_copies = tee(readings)
        changes = (reading.value for reading in for_changes)
        copies = (reading.is_copy for reading in for_copies)
        verdict = follow_pairs(changes, pool.size, worse_level=pool.level, tolerance=tolerance, copies=copies).verdict
    when = pool.stop_after(seen)
    _refuse_hopeless(pool, seen)
    refuse_repeats(pool, seen, tolerance, level)
    improved = [each.place for each in seen if _change(each) > 0]
    regressed = [each.place for each in seen if _change(each) < 0]
    message = (
        f"{pool.label} is {relation(verdict, asked)} than {baseline_of(pool).label} by the sequential test, {when}: "
        f"{_sides(seen)} ({len(improved):,} improved, {len(regressed):,} regressed)."
    )
    message += regressions(pool, verdict, regressed)
    distinct = {(each.row.digest, each.twin and each.twin.digest) for each in seen if _change(each) < 0}
    if verdict == WORSE and len(distinct) < len(regressed):
        message += f" {WORSE_ON_COPIES}"
    if tolerance is not None:
        if verdict == WITHIN_TOLERANCE:
            return within(message, f"{in_points(tolerance)}, {when}")
        if verdict == WORSE:
            return beyond(verdict, message, in_points(tolerance), "Without early stopping, its size would be measured.")
        return _beyond(pool, verdict, message, tolerance)
    if verdict == BETTER:
        return Verdict(PASSED, message, note=f"Shown to be better {when}.")
    if verdict == WORSE:
        return Verdict(FAILED, message)
    if asked == BETTER:
        return _not_shown_better(pool, message)
    # It ran to the horizon, so the whole run's range can be given.
    whole = compare_on_success(pool)
    note = possible_drop(whole.low)
    if whole.verdict == WORSE:
        note += " The fixed test would say worse: early stopping gives up some power at the horizon."
    return Verdict(PASSED, f"{message} {note}", note=note)


def _not_shown_better(pool: EpisodePool, message: str) -> Verdict:
    gains = success_gains(pool.result, baseline_of(pool).result)
    return Verdict(FAILED, message + about_copies(gains) + about_seeds(gains))


def _beyond(pool: EpisodePool, verdict: str, message: str, tolerance: float) -> Verdict:
    gains = success_gains(pool.result, baseline_of(pool).result)
    more = advice(pool, gains, episodes_for_changes(gains, tolerance))
    return beyond(verdict, message + about_copies(gains), in_points(tolerance), more)


def episodes_for_changes(gains: Sample, tolerance: float) -> int | None:
    """Return the episodes that it would take to show a tolerance, if gains of 1, 0 and -1 go on as in this sample."""
    if gains.is_correlated:
        return episodes_for_bet(gains, -1, -tolerance)
    changes = gains.present
    return episodes_for_tolerance(float((changes > 0).mean()), float((changes < 0).mean()), tolerance)


def _change(each: Pair) -> int:
    return bool(each.row.success) - bool(each.twin and each.twin.success)


def _sides(seen: Sequence[Pair]) -> str:
    solved = sum(bool(each.row.success) for each in seen)
    return f"{solved:,} successes against {solved - sum(map(_change, seen)):,}, in {counted(len(seen), 'episode')}"


def _refuse_hopeless(pool: EpisodePool, seen: Sequence[Pair]) -> None:
    if any(each.row.success or _change(each) for each in seen):
        return
    sides = ((plan, role) for plan in (*pool.plans, *pool.siblings) for role in plan.checkpoints)
    if not any(row.success for plan, role in sides for row in pool.supply.result(plan, role).rows):
        raise PolicyEvalError(
            f"neither checkpoint succeeded in any episode of {pool.name}, so the comparison could not have failed. "
            "Check the rules, and that the policies are meant for this task."
        )
