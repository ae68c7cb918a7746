"""Gates on the policy's success against the baseline's."""

import math
from collections.abc import Sequence
from itertools import tee

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.base.formatting import counted, in_points, possible_drop
from pytest_policyeval.base.validation import is_number
from pytest_policyeval.gates.pool import FAILED, PASSED, EpisodePool, Pair, Verdict
from pytest_policyeval.gates.undecided import about_copies, about_seeds, advice
from pytest_policyeval.results.comparison import (
    NOT_PAIRED,
    WORSE_ON_COPIES,
    Comparison,
    compare_success,
    success_gains,
    why_approximate,
)
from pytest_policyeval.stats.paired.mcnemar import BETTER, NO_CLEAR_DIFFERENCE, WORSE
from pytest_policyeval.stats.sample_size import episodes_for_bet, episodes_for_tolerance
from pytest_policyeval.stats.samples import Sample
from pytest_policyeval.stats.sequential.evaluation import WITHIN_TOLERANCE, follow_pairs
from pytest_policyeval.stats.sequential.suite import follow_suite_pairs

from .wording import (
    baseline_of,
    describe_comparison,
    gate_level,
    list_regressions,
    refuse_copied_pairs,
    refuse_too_few,
    relation,
    tolerance_met,
    tolerance_not_met,
)


def compare_on_success(pool: EpisodePool) -> Comparison:
    """Compare the two sides' success on all the episodes."""
    baseline = baseline_of(pool)
    if pool.result.success is None:
        raise pool.no_success_rule()
    return compare_success(pool.result, baseline.result, pool.plans)


def check_tolerance(tolerance: object, metric: str | None) -> None:
    """Raise an error unless a tolerance is a valid rate, or a valid amount of the metric."""
    if metric is None:
        limit = 1.0
        expected = "above 0 and below 1, such as 0.05 for 5 points"
    else:
        limit = math.inf
        expected = f"above 0, in {metric}'s units"
    if not is_number(tolerance) or not 0 < float(tolerance) < limit:
        raise PolicyEvalError(f"a tolerance must be a number {expected}, not {tolerance!r}.")


def gate_success(pool: EpisodePool, asked: str, tolerance: float | None) -> Verdict:
    """Judge the policy's success against the baseline's.

    Args:
        pool: The policy's episodes.
        asked: WORSE for a gate that fails on `worse`, or BETTER for one that passes only on `better`.
        tolerance: If given, the gate passes only when any loss is shown to be less than this rate.
    """
    # A missing baseline is reported before anything else.
    baseline_of(pool)
    level = gate_level(pool, asked, tolerance)
    refuse_too_few(pool.size, "", level)
    if pool.stops_early:
        seen: list[Pair] = []
        verdict = _run_sequential_test(pool, seen, tolerance)
        # A suite that runs out of episodes takes the fixed-size test.
        if not (pool.is_pooled and verdict == NO_CLEAR_DIFFERENCE):
            return _verdict_at_stop(pool, asked, tolerance, seen, verdict)
    return _fixed_size_verdict(pool, asked, tolerance)


def _fixed_size_verdict(pool: EpisodePool, asked: str, tolerance: float | None) -> Verdict:
    comparison = compare_on_success(pool)
    pairs = pool.all_pairs()
    _refuse_if_nothing_succeeds(pool, pairs)
    refuse_copied_pairs(pool, pairs, tolerance, gate_level(pool, asked, tolerance))
    message = describe_comparison(pool, asked, comparison, _describe_totals(pairs))
    if comparison.approximate and comparison.paired:
        message += f" {why_approximate(pool.result, comparison)}"
    if tolerance is not None:
        if comparison.low > -tolerance:
            return tolerance_met(message, in_points(tolerance), paired=comparison.paired)
        return _not_shown_within(pool, comparison.verdict, message, tolerance)
    if comparison.verdict == BETTER:
        return Verdict(PASSED, message)
    if comparison.verdict == WORSE:
        return Verdict(FAILED, message)
    if asked == BETTER:
        return _not_shown_better(pool, message)
    # Reports state the possible drop themselves, so it needs no note.
    return Verdict(PASSED, f"{message} {possible_drop(comparison.low)}")


def _run_sequential_test(pool: EpisodePool, seen: list[Pair], tolerance: float | None) -> str:
    """Read episodes into `seen` until the test has a verdict, and return that."""

    def checked_gain(pair: Pair) -> int:
        if pair.row.success is None:
            raise pool.no_success_rule()
        return _gain(pair)

    readings = pool.readings(seen, checked_gain, paired=True)
    if pool.is_pooled:
        return follow_suite_pairs(pool.rounds_before_horizon(readings), pool.level, tolerance)
    for_gains, for_copies = tee(readings)
    gains = (reading.value for reading in for_gains)
    copies = (reading.is_copy for reading in for_copies)
    stop = follow_pairs(gains, pool.size, worse_level=pool.level, tolerance=tolerance, copies=copies)
    return stop.verdict


def _verdict_at_stop(
    pool: EpisodePool, asked: str, tolerance: float | None, seen: Sequence[Pair], verdict: str
) -> Verdict:
    """Turn the verdict of the sequential test into that of the gate."""
    when = pool.stop_after(seen)
    _refuse_if_nothing_succeeds(pool, seen)
    refuse_copied_pairs(pool, seen, tolerance, gate_level(pool, asked, tolerance))
    message = _describe_stop(pool, asked, seen, verdict, when)
    if tolerance is not None:
        if verdict == WITHIN_TOLERANCE:
            return tolerance_met(message, f"{in_points(tolerance)}, {when}", paired=_are_paired(seen))
        if verdict == WORSE:
            hint = "Without early stopping, its size would be measured."
            return tolerance_not_met(verdict, message, in_points(tolerance), hint)
        return _not_shown_within(pool, verdict, message, tolerance)
    if verdict == BETTER and not _are_paired(seen):
        return Verdict(PASSED, message, note=f"Better {when}. {NOT_PAIRED}")
    if verdict == BETTER:
        return Verdict(PASSED, message, note=f"Shown to be better {when}.")
    if verdict == WORSE:
        return Verdict(FAILED, message)
    if asked == BETTER:
        return _not_shown_better(pool, message)
    # Every episode ran, so the confidence interval of the whole run is valid.
    whole_run = compare_on_success(pool)
    note = possible_drop(whole_run.low)
    if whole_run.verdict == WORSE:
        note += " The fixed test would say worse: early stopping gives up some power at the horizon."
    return Verdict(PASSED, f"{message} {note}", note=note)


def _describe_stop(pool: EpisodePool, asked: str, seen: Sequence[Pair], verdict: str, when: str) -> str:
    improved = [pair for pair in seen if _gain(pair) > 0]
    regressed = [pair for pair in seen if _gain(pair) < 0]
    message = (
        f"{pool.label} is {relation(verdict, asked)} than {baseline_of(pool).label} "
        f"by the sequential test, {when}: {_describe_totals(seen)}"
    )
    if not _are_paired(seen):
        return f"{message}. {NOT_PAIRED}"
    message += f" ({len(improved):,} improved, {len(regressed):,} regressed)."
    message += list_regressions(pool, verdict, [pair.position for pair in regressed])
    distinct_regressions = {pair.digests for pair in regressed}
    if verdict == WORSE and len(distinct_regressions) < len(regressed):
        message += f" {WORSE_ON_COPIES}"
    return message


def _not_shown_better(pool: EpisodePool, message: str) -> Verdict:
    gains = success_gains(pool.result, baseline_of(pool).result)
    return Verdict(FAILED, message + about_copies(gains) + about_seeds(gains))


def _not_shown_within(pool: EpisodePool, verdict: str, message: str, tolerance: float) -> Verdict:
    gains = success_gains(pool.result, baseline_of(pool).result)
    hint = advice(pool, gains, episodes_for_changes(gains, tolerance))
    return tolerance_not_met(verdict, message + about_copies(gains), in_points(tolerance), hint)


def episodes_for_changes(gains: Sample, tolerance: float) -> int | None:
    """Return the episodes needed to meet a tolerance, if gains of 1, 0 and -1 go on as they have."""
    if gains.is_correlated:
        return episodes_for_bet(gains, -1, -tolerance)
    improved = float((gains.present > 0).mean())
    regressed = float((gains.present < 0).mean())
    return episodes_for_tolerance(improved, regressed, tolerance)


def _are_paired(pairs: Sequence[Pair]) -> bool:
    return all(pair.baseline is not None and pair.row.is_paired_with(pair.baseline) for pair in pairs)


def _baseline_succeeded(pair: Pair) -> bool:
    return pair.baseline is not None and bool(pair.baseline.success)


def _gain(pair: Pair) -> int:
    """Return 1 if only the policy succeeded, -1 if only the baseline did, and otherwise 0."""
    return bool(pair.row.success) - _baseline_succeeded(pair)


def _describe_totals(pairs: Sequence[Pair]) -> str:
    policy = sum(bool(pair.row.success) for pair in pairs)
    baseline = sum(map(_baseline_succeeded, pairs))
    return f"{policy:,} successes against {baseline:,}, in {counted(len(pairs), 'episode')}"


def _refuse_if_nothing_succeeds(pool: EpisodePool, seen: Sequence[Pair]) -> None:
    """Raise an error if neither side ever succeeds, in any evaluation under the marker."""
    if any(pair.row.success or _baseline_succeeded(pair) for pair in seen):
        return
    for plan in (*pool.plans, *pool.siblings):
        for role in plan.checkpoints:
            if any(row.success for row in pool.source.result(plan, role).rows):
                return
    raise PolicyEvalError(
        f"neither checkpoint succeeded in any episode of {pool.name}, so the comparison could not "
        "have failed. Check the rules, and that the policies are meant for this task."
    )
