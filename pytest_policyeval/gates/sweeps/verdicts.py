"""The gates on a sweep: a success rate at each value, and the comparison with the baseline."""

from collections.abc import Sequence
from dataclasses import replace

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.base.formatting import bound, counted, one_sided, percent, possible_drop
from pytest_policyeval.gates.comparison.wording import baseline_of, refuse_too_few
from pytest_policyeval.gates.pool import FAILED, PASSED, EpisodePool, Verdict
from pytest_policyeval.gates.undecided import NO_NUMBER_WOULD_SHOW, about_copies, fresh_seed, why_more_would_not_help
from pytest_policyeval.results.comparison import NOT_PAIRED, WORSE_ON_COPIES
from pytest_policyeval.results.sweeps.comparison import CurveComparison
from pytest_policyeval.results.sweeps.replay import how_to_replay
from pytest_policyeval.results.sweeps.result import SweepResult
from pytest_policyeval.results.sweeps.wording import listed, title, where_it_holds, where_it_is_worse
from pytest_policyeval.schema.conditions.base import Value
from pytest_policyeval.schema.conditions.sweep import EnvelopeRate
from pytest_policyeval.schema.plan import BASELINE, POLICY
from pytest_policyeval.stats.intervals import rate_lower_bound
from pytest_policyeval.stats.sample_size import episodes_to_prove


def gate_rate(pool: EpisodePool, sweep: SweepResult, asked: EnvelopeRate, values: Sequence[Value]) -> Verdict:
    """Judge whether each of `values` reaches a rate. All must be shown, so each proof has the whole level."""
    curve = sweep.curves[pool.role]
    requirement = percent(asked.rate)
    if asked.proven:
        requirement = f"a proven {requirement}"
        for value in values:
            at_value = replace(pool, name=f"{pool.name} with {sweep.plan.name} at {sweep.condition.text(value)}")
            at_value.refuse_copies([row.digest for row in curve.results[value].rows])
    gate = f"the gate is {requirement} at {listed(sweep, values)}."

    def facts(value: Value) -> str:
        where = f"With {title(sweep)} at {sweep.condition.text(value)}"
        return f"{where}, {pool.label} succeeded in {curve.success[value]}; {gate}"

    missed = [value for value in values if curve.success[value].rate < asked.rate]
    if missed:
        # The mildest condition that fails says most about why.
        value = sweep.mildest(missed)
        message = f"{facts(value)} It {where_it_holds(sweep, asked._replace(proven=False), pool.role)}."
        if pool.role == POLICY:
            message += f" {how_to_replay(sweep, value, curve.results[value].failure_groups[0].rows[0])}"
        return Verdict(FAILED, message)
    if not asked.proven:
        lowest = min(values, key=lambda value: curve.success[value].rate)
        return Verdict(PASSED, f"{facts(lowest)} That is its lowest.")

    lower_bounds = {value: rate_lower_bound(curve.sample(value)) for value in values}
    weakest = min(values, key=lower_bounds.__getitem__)
    finding = f"The lowest exact lower bound is {bound(lower_bounds[weakest], up=False)}."
    finding += about_copies(curve.sample(weakest))
    if lower_bounds[weakest] >= asked.rate:
        return Verdict(PASSED, f"{facts(weakest)} {finding}", note=finding)
    return Verdict(FAILED, f"Undecided: {facts(weakest)} {finding} {_advice(pool, sweep, weakest, asked.rate)}")


def _advice(pool: EpisodePool, sweep: SweepResult, value: Value, rate: float) -> str:
    """Say what would settle a proof that is undecided at one value."""
    curve = sweep.curves[pool.role]
    reason = why_more_would_not_help([replace(sweep.evaluation, episodes=sweep.plan.episodes)], curve.sample(value))
    if reason is not None:
        return reason
    needed = episodes_to_prove(curve.success[value].rate, rate)
    if needed is None:
        return NO_NUMBER_WOULD_SHOW
    return (
        "If these numbers hold, a fresh run has an 80% chance to settle this value: give the sweep "
        f"episodes={max(needed, sweep.plan.episodes + 1)}, and run it with --policy-seed={fresh_seed(pool)}."
    )


def gate_not_worse(pool: EpisodePool, sweep: SweepResult) -> Verdict:
    """Judge whether the policy is clearly worse than the baseline, at some value or over the whole curve."""
    baseline = baseline_of(pool)
    comparison = sweep.comparison
    if comparison is None:
        raise pool.no_success_rule()
    refuse_too_few(sweep.plan.episodes, " at each value", comparison.value_level)
    if not any(rate.count for curve in sweep.curves.values() for rate in curve.success.values()):
        raise PolicyEvalError(
            f"neither checkpoint succeeded at any swept value of {sweep.plan.name}, so the comparison could not have "
            "failed. Check the rules, or sweep milder values."
        )
    subject = f"In the sweep of {title(sweep)}, {pool.label}"
    level = f"at this sweep's level of {one_sided(comparison.level)}"
    places = where_it_is_worse(sweep)
    if places is None:
        finding = _possible_drop(sweep, comparison) + _caveat(comparison)
        return Verdict(
            PASSED, f"{subject} is not clearly worse than {baseline.label}, {level}. {finding}", note=finding
        )

    value = min(comparison.worse_at or comparison.changes, key=lambda value: comparison.changes[value].gain)
    new, old = sweep.curves[POLICY], sweep.curves[BASELINE]
    pairs = zip(new.results[value].rows, old.results[value].rows, strict=True)
    regressed = next(row for row, baseline_row in pairs if baseline_row.success and not row.success)
    totals = f"{new.success[value].count:,} successes against {old.success[value].count:,}"
    return Verdict(
        FAILED,
        f"{subject} is worse than {baseline.label} {places}, {level}. The largest drop is at "
        f"{sweep.condition.text(value)}: {totals}, in "
        f"{counted(sweep.plan.episodes, 'episode')}.{_caveat(comparison)} {how_to_replay(sweep, value, regressed)}",
    )


def _possible_drop(sweep: SweepResult, comparison: CurveComparison) -> str:
    """Say how large a drop remains possible, at the value that did worst."""
    changes = comparison.changes
    value = min(changes, key=lambda value: (changes[value].gain, -changes[value].regressed))
    return f"{possible_drop(changes[value].low).removesuffix('.')} at {sweep.condition.text(value)}."


def _caveat(comparison: CurveComparison) -> str:
    """Return why a comparison has no guarantee, with a space before it, or nothing if it has one."""
    if not comparison.paired:
        return f" {NOT_PAIRED}"
    if comparison.rests_on_copies:
        return f" {WORSE_ON_COPIES}"
    return ""
