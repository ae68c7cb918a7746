"""Gates on the policy against the baseline."""

import math
import numbers
from collections.abc import Sequence

import numpy as np

from ..records.errors import PolicyEvalError
from ..records.levels import LEVEL, fewest_pairs
from ..records.metric_kinds import HIGHER
from ..records.text import counted, in_points, number, one_sided, possible_drop
from ..stats.overlap import thinned_pairs, widened
from ..stats.paired import BETTER, NO_CLEAR_DIFFERENCE, WORSE, paired_test, within_tolerance
from ..stats.planning import episodes_for_mean, episodes_for_tolerance
from ..stats.sequential import WITHIN_TOLERANCE, follow_pairs
from .metric_gates import metrics_of
from .pool import FAILED, PASSED, Pool, Seen, Verdict, alike, fresh_run
from .results import Comparison, compare_metric, compare_success

# A suite's sequential test counts a round as one pair. With fewer, only the fixed test has much of a chance to fail.
_FEWEST_ROUNDS = 30


def compare(pool: Pool, metric: str | None) -> Comparison:
    baseline = _baseline(pool)
    if metric is not None:
        return compare_metric(metric, metrics_of(pool)[metric], metrics_of(baseline)[metric], pool.level)
    if pool.result.success is None:
        raise pool.unjudged()
    return compare_success(pool.result, baseline.result, pool.level, len(pool.plans))


def check_tolerance(tolerance: object, metric: str | None) -> None:
    most = 1 if metric is None else math.inf
    if isinstance(tolerance, bool) or not isinstance(tolerance, numbers.Real) or not 0 < float(tolerance) < most:
        units = "above 0 and below 1, such as 0.05 for 5 points" if metric is None else f"above 0, in {metric}'s units"
        raise PolicyEvalError(f"a tolerance must be a number {units}, not {tolerance!r}.")


def gate_comparison(pool: Pool, asked: str, metric: str | None, tolerance: float | None) -> Verdict:
    """`asked` is what the gate looks for: it fails on `worse`, or passes on `better`."""
    _baseline(pool)
    # A gate that must show something can always fail.
    showing = asked == BETTER or tolerance is not None
    level = LEVEL if showing else pool.level
    _refuse_too_few(pool.size, "", level)
    if metric is not None:
        return _on_metric(pool, asked, metric, tolerance, level)
    if pool.stops_early(showing) and (len(pool.plans) == 1 or pool.plans[0].episodes >= _FEWEST_ROUNDS):
        return _follow(pool, asked, tolerance, level)
    comparison, seen = compare(pool, None), pool.all_seen()
    _refuse_hopeless(pool, seen)
    _refuse_repeats(pool, seen, tolerance, level)
    effect = pool.overlap([*map(_change, seen)])
    message = _stated(pool, asked, comparison, _sides(seen)) + alike(effect)
    counts = thinned_pairs(len(comparison.improved), len(comparison.regressed), comparison.pairs, effect)
    if tolerance is None:
        clear = asked == WORSE or effect == 1 or paired_test(*counts).verdict == BETTER
        return _plain(asked, comparison, message, possible_drop(comparison.low), clear)
    if within_tolerance(*counts, tolerance):
        return _within(message, in_points(tolerance))
    return _beyond(comparison.verdict, message, in_points(tolerance), _more(pool, seen, tolerance, effect))


def _follow(pool: Pool, asked: str, tolerance: float | None, level: float) -> Verdict:
    def change(each: Seen) -> int:
        if each.row.success is None:
            raise pool.unjudged()
        return _change(each)

    seen: list[Seen] = []
    changes = map(change, pool.one_by_one(seen))
    stop = follow_pairs(changes, pool.size, worse_level=pool.level, tolerance=tolerance, every=len(pool.plans))
    when = pool.stop_after(seen)
    _refuse_hopeless(pool, seen)
    _refuse_repeats(pool, seen, tolerance, level)
    improved, regressed = ([each.place for each in seen if _change(each) == sign] for sign in (1, -1))
    relation = _relation(stop.verdict, asked)
    message = (
        f"{pool.label} is {relation} than {_baseline(pool).label} by the sequential test, {when}: {_sides(seen)} "
        f"({len(improved):,} improved, {len(regressed):,} regressed)."
    )
    message += _regressions(pool, stop.verdict, regressed)
    if tolerance is not None:
        if stop.verdict == WITHIN_TOLERANCE:
            return _within(message, f"{in_points(tolerance)}, {when}")
        return _beyond(stop.verdict, message, in_points(tolerance), _more(pool, seen, tolerance))
    if stop.verdict != NO_CLEAR_DIFFERENCE:
        return Verdict(PASSED if stop.verdict == BETTER else FAILED, message, note=f"Shown to be better {when}.")
    if asked == BETTER:
        return Verdict(FAILED, message)
    # It ran to the horizon, so the whole run's range can be given.
    whole = compare(pool, None)
    note = possible_drop(whole.low)
    if whole.verdict == WORSE:
        note += " The fixed test would say worse: early stopping gives up some power at the horizon."
    return Verdict(PASSED, f"{message} {note}", note=note)


def _on_metric(pool: Pool, asked: str, metric: str, tolerance: float | None, level: float) -> Verdict:
    baseline, metrics = _baseline(pool), metrics_of(pool)
    if metric not in metrics and metric in baseline.result.metrics:
        if metric == "safe_failure" and asked == WORSE and all(row.success for row in pool.result.rows):
            return Verdict(PASSED, f"{pool.label} never failed, so its safe_failure cannot be worse.")
        return Verdict(FAILED, f"No episode of {pool.label} has {metric}, and some of {baseline.label} do.")
    _refuse_repeats(pool, pool.all_seen(), tolerance, level)
    comparison, mean = compare(pool, metric), metrics[metric]
    _refuse_too_few(comparison.pairs, f" in which both sides have {metric}", level)
    sides = f"{metric} {' against '.join(map(number, comparison.means))} in {counted(comparison.pairs, 'episode')}"
    message = _stated(pool, asked, comparison, sides)
    if mean.missing:
        return Verdict(
            FAILED, f"{message} But {metric} is missing in {pool.listed(mean.missing)}, which could hide a regression."
        )
    sign = 1 if mean.better == HIGHER else -1
    values = np.array([mean.values, baseline.result.metrics[metric].values])
    effect = 1 if asked == WORSE and tolerance is None else pool.overlap(values[0] - values[1])
    message += alike(effect)
    loss = -sign * widened(comparison.difference, comparison.low if sign > 0 else comparison.high, effect)
    if tolerance is None:
        note = f"Its {metric} could be worse by up to {number(loss)}." if loss > 0 else ""
        return _plain(asked, comparison, message, note, effect == 1 or loss < 0)
    values = values[:, ~np.isnan(values).any(axis=0)]
    gains = sign * (values[0] - values[1])
    needed: int | None
    # Values that are all 0 or 1 may be a rate, and sign flips of 20 ties would show any tolerance.
    if np.isin(values, (0, 1)).all() and tolerance < 1:
        wins, losses = len(comparison.improved), len(comparison.regressed)
        if within_tolerance(*thinned_pairs(wins, losses, len(gains), effect), tolerance):
            return _within(message, f"{tolerance:g} in {metric}")
        needed = episodes_for_tolerance(wins / len(gains), losses / len(gains), tolerance)
    elif loss < tolerance:
        return _within(message, f"{tolerance:g} in {metric}")
    else:
        needed = episodes_for_mean(float(gains.mean()) + tolerance, float(gains.std()))
    more = fresh_run(needed and math.ceil(needed * effect * pool.size / len(gains)), pool)
    return _beyond(comparison.verdict, message, f"{tolerance:g} in {metric}", more)


def _stated(pool: Pool, asked: str, comparison: Comparison, sides: str) -> str:
    relation = _relation(comparison.verdict, asked)
    level = f" at this run's level of {one_sided(pool.level)}" if pool.level != LEVEL and WORSE in relation else ""
    message = f"{pool.label} is {relation} than {_baseline(pool).label}{level}: {sides}, {comparison}."
    return message + _regressions(pool, comparison.verdict, comparison.regressed)


def _relation(verdict: str, asked: str) -> str:
    return verdict if verdict in (BETTER, WORSE) else f"not clearly {asked}"


def _regressions(pool: Pool, verdict: str, regressed: Sequence[int]) -> str:
    return f" Regressed: {pool.listed(regressed)}." if regressed and verdict != BETTER else ""


def _plain(asked: str, comparison: Comparison, message: str, hidden: str, clear: bool) -> Verdict:
    """`clear` is whether a `better` would stand, given the overlap."""
    if comparison.verdict == BETTER:
        return Verdict(PASSED, message) if clear else Verdict(FAILED, f"Undecided: {message} That leaves too few.")
    if asked == BETTER or comparison.verdict == WORSE:
        return Verdict(FAILED, message)
    # Reports say it themselves of the success rate.
    return Verdict(PASSED, f"{message} {hidden}".strip(), note=hidden if comparison.means else "")


def _within(message: str, tolerance: str) -> Verdict:
    shown = f"Any loss was shown to be less than {tolerance}."
    return Verdict(PASSED, f"{shown} {message}", note=shown)


def _beyond(verdict: str, message: str, tolerance: str, more: str) -> Verdict:
    opening = "A" if verdict == WORSE else "Undecided: a"
    return Verdict(FAILED, f"{opening} loss of {tolerance} or more has not been ruled out. {message} {more}")


def _more(pool: Pool, seen: Sequence[Seen], tolerance: float, effect: float = 1) -> str:
    improved, regressed = (sum(_change(each) == sign for each in seen) / len(seen) for sign in (1, -1))
    needed = episodes_for_tolerance(improved, regressed, tolerance)
    return fresh_run(needed and math.ceil(needed * effect), pool)


def _change(each: Seen) -> int:
    return bool(each.row.success) - bool(each.twin and each.twin.success)


def _sides(seen: Sequence[Seen]) -> str:
    solved = sum(bool(each.row.success) for each in seen)
    return f"{solved:,} successes against {solved - sum(map(_change, seen)):,}, in {counted(len(seen), 'episode')}"


def _baseline(pool: Pool) -> Pool:
    if pool.baseline is None:
        raise PolicyEvalError(
            f"{pool.name} has no baseline to compare with. Give one with --compare=old.pt, "
            "or let the gate skip without one with optional=True."
        )
    return pool.baseline


def _refuse_too_few(pairs: int, which: str, level: float) -> None:
    if pairs < fewest_pairs(level):
        shared = "" if level == LEVEL else f" at this run's level of {one_sided(level)}"
        raise PolicyEvalError(
            f"{counted(pairs, 'episode')}{which} can never show a difference{shared}, whatever happens in them. "
            f"A comparison needs at least {fewest_pairs(level)}, and a useful one about 100."
        )


def _refuse_repeats(pool: Pool, seen: Sequence[Seen], tolerance: float | None, level: float) -> None:
    pairs = [(each.row.digest, each.twin and each.twin.digest) for each in seen]
    if tolerance is not None:
        pool.refuse_copies(pairs)
    if len(pool.plans) > 1:
        _refuse_too_few(len(set(pairs)), " that are not copies of each other", level)


def _refuse_hopeless(pool: Pool, seen: Sequence[Seen]) -> None:
    if any(each.row.success or _change(each) for each in seen):
        return
    sides = ((plan, role) for plan in (*pool.plans, *pool.siblings) for role in plan.checkpoints)
    if not any(row.success for plan, role in sides for row in pool.supply.result(plan, role).rows):
        raise PolicyEvalError(
            f"neither checkpoint succeeded in any episode of {pool.name}, so the comparison could not have failed. "
            "Check the rules, and that the policies are meant for this task."
        )
