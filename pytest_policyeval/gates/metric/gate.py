"""The gate on one metric: its arguments, and the verdict on its mean."""

import math
import numbers
from collections.abc import Mapping

import numpy as np

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.base.formatting import counted, number
from pytest_policyeval.base.lookup import Lookup
from pytest_policyeval.base.validation import is_number
from pytest_policyeval.gates.pool import FAILED, PASSED, EpisodePool, Verdict
from pytest_policyeval.gates.undecided import about_copies, advice
from pytest_policyeval.results.result import Mean
from pytest_policyeval.schema.bounds import Bounds
from pytest_policyeval.schema.metric_kinds import BUILT_IN_METRICS, HARDWARE_METRICS, MOTION, SOLVED, MetricKind

from .bounds import known_bounds
from .proofs import MeanProof, approximation_caveat, prove_at_least, prove_at_most
from .quantile import gate_quantile

# A mean within this relative distance of its limit differs only by the rounding of decimals.
_ROUNDING = 1e-14
_WORST_EPISODES_LISTED = 3


def metrics_of(pool: EpisodePool) -> Mapping[str, Mean]:
    return Lookup("metric", pool.result.metrics, pool.label)


def gate_metric(
    pool: EpisodePool,
    name: str,
    at_least: float | None,
    at_most: float | None,
    proven: bool,
    allow_missing: bool,
    given: Bounds,
    quantile: float | None = None,
) -> Verdict:
    """Judge a metric's mean or quantile. The arguments are those of `Evaluation.require_metric`."""
    requirement = _describe_limits(name, at_least, at_most)
    if quantile is not None and not (is_number(quantile) and 0 <= quantile <= 1):
        raise PolicyEvalError(f"quantile must be from 0 to 1, such as 0.95 for the 95th percentile, not {quantile!r}.")
    metrics = metrics_of(pool)
    never_failed = all(row.success for row in pool.result.rows)
    if name == "safe_failure" and "safety_events" in metrics and never_failed:
        return Verdict(PASSED, f"{pool.label} never failed, so there is no safe_failure to gate.")
    if name not in metrics and _is_absent_because_of_policy(pool, name):
        return Verdict(FAILED, f"No episode of {pool.label} has {name}.")

    mean = metrics[name]
    limits = Bounds(at_least, at_most)
    bounds = known_bounds(name, given, pool)
    if quantile is not None:
        return gate_quantile(pool, name, float(quantile), limits, proven, allow_missing)
    subject = f"The mean {name} of {pool.label}"
    if proven:
        message = f"{subject} is {mean}; the gate is {requirement}, proven."
    else:
        message = f"{subject} is {mean}; the gate is {requirement}."
    if mean.missing and not allow_missing:
        missing = pool.listed(mean.missing)
        return Verdict(FAILED, f"{message} It is missing in {missing}; allow_missing=True lets that pass.")
    if not _is_within(mean.mean, limits):
        return _missed(pool, mean, limits, message)
    if not proven:
        return Verdict(PASSED, message)
    facts = f"{subject} is {number(mean.mean)} in {counted(mean.n, 'episode')}"
    return _prove(pool, mean, limits, bounds, f"{facts}; the gate is {requirement}")


def _describe_limits(name: str, at_least: float | None, at_most: float | None) -> str:
    """Return words such as "at least 1 and at most 2", or raise an error if a limit is invalid."""
    limits = {}
    if at_least is not None:
        limits["at least"] = at_least
    if at_most is not None:
        limits["at most"] = at_most
    if not limits or not all(map(_is_finite, limits.values())):
        raise PolicyEvalError(f"require_metric({name!r}) needs a finite at_least or at_most.")
    return " and ".join(f"{words} {limit:g}" for words, limit in limits.items())


def _is_finite(limit: object) -> bool:
    return isinstance(limit, numbers.Real) and math.isfinite(limit)


def _is_within(mean: float, limits: Bounds) -> bool:
    too_low = limits.low is not None and _is_clearly_below(mean, limits.low)
    too_high = limits.high is not None and _is_clearly_below(limits.high, mean)
    return not (too_low or too_high)


def _is_clearly_below(value: float, other: float) -> bool:
    return value < other and not math.isclose(value, other, rel_tol=_ROUNDING)


def _missed(pool: EpisodePool, mean: Mean, limits: Bounds, message: str) -> Verdict:
    """Fail a mean that is outside its limits, and name the worst episodes."""
    rounded = float(f"{mean.mean:.4g}")
    if limits.contains(rounded):
        message += f" Unrounded, the mean is {mean.mean!r}."
    if limits.low is not None and mean.mean < limits.low:
        worst_first = mean.values.argsort(kind="stable")
    else:
        worst_first = (-mean.values).argsort(kind="stable")
    worst = worst_first[: min(mean.n, _WORST_EPISODES_LISTED)].tolist()
    return Verdict(FAILED, f"{message} Look at {pool.listed(worst)}.")


def _prove(pool: EpisodePool, mean: Mean, limits: Bounds, bounds: Bounds, facts: str) -> Verdict:
    """Judge whether the true mean is shown to be within the limits."""
    present = np.flatnonzero(~np.isnan(mean.values)).tolist()
    pool.refuse_copies([pool.result.rows[index].digest for index in present])
    sample = pool.result.sample(mean.values)
    proofs: list[MeanProof] = []
    if limits.low is not None:
        proofs.append(prove_at_least(sample, limits.low, bounds))
    if limits.high is not None:
        proofs.append(prove_at_most(sample, limits.high, bounds))

    # The two proofs may say the same, and it is said once.
    findings = " ".join(dict.fromkeys(proof.finding for proof in proofs)) + about_copies(sample)
    assumptions = dict.fromkeys(proof.assumption for proof in proofs if proof.assumption)
    if assumptions:
        findings += " " + approximation_caveat(", and ".join(assumptions))
        message = f"{facts}, with confidence. {findings}"
    else:
        message = f"{facts}, proven. {findings}"
    if all(proof.holds for proof in proofs):
        return Verdict(PASSED, message, note=findings)
    return Verdict(FAILED, f"Undecided: {message} {advice(pool, sample, _episodes_needed(proofs))}")


def _episodes_needed(proofs: list[MeanProof]) -> int | None:
    """Return the episodes that would settle every open proof, or None if no number would."""
    most = 0
    for proof in proofs:
        if proof.holds:
            continue
        if proof.needed is None:
            return None
        most = max(most, proof.needed)
    return most


def _is_absent_because_of_policy(pool: EpisodePool, name: str) -> bool:
    """Return whether another policy could have had a metric that no episode has."""
    if name in HARDWARE_METRICS:
        return pool.plans[0].hardware
    applies_to = BUILT_IN_METRICS.get(name, MetricKind(None)).of
    if applies_to == SOLVED:
        success = pool.result.success
        return success is not None and success.count == 0
    return applies_to == MOTION and "path_length_m" in pool.result.metrics
