"""The gate on one metric's mean."""

import math
import numbers
from collections.abc import Mapping

import numpy as np

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.base.formatting import counted, number
from pytest_policyeval.base.lookup import Named
from pytest_policyeval.gates.pool import FAILED, PASSED, EpisodePool, Verdict
from pytest_policyeval.gates.undecided import about_copies, advice
from pytest_policyeval.results.result import Mean
from pytest_policyeval.schema.bounds import Bounds
from pytest_policyeval.schema.metric_kinds import BUILT_IN_METRICS, MOTION, SOLVED, Kind

from .bounds import known_bounds
from .proofs import MeanProof, prove_at_least, prove_at_most

# Relative. A mean this near to its limit differs from it only by the rounding of decimals to binary.
_ROUNDING = 1e-14


def metrics_of(pool: EpisodePool) -> Mapping[str, Mean]:
    return Named("metric", pool.result.metrics, pool.label)


def gate_metric(
    pool: EpisodePool,
    name: str,
    at_least: float | None,
    at_most: float | None,
    proven: bool,
    allow_missing: bool,
    given: Bounds,
) -> Verdict:
    stated = {words: limit for words, limit in (("at least", at_least), ("at most", at_most)) if limit is not None}
    if not stated or not all(isinstance(limit, numbers.Real) and math.isfinite(limit) for limit in stated.values()):
        raise PolicyEvalError(f"require_metric({name!r}) needs a finite at_least or at_most.")
    metrics = metrics_of(pool)
    if name == "safe_failure" and "safety_events" in metrics and all(row.success for row in pool.result.rows):
        return Verdict(PASSED, f"{pool.label} never failed, so there is no safe_failure to gate.")
    if name not in metrics and _could_have(pool, name):
        return Verdict(FAILED, f"No episode of {pool.label} has {name}.")
    mean, limits = metrics[name], Bounds(at_least, at_most)
    bounds = known_bounds(name, given, pool)
    gate = " and ".join(f"{words} {limit:g}" for words, limit in stated.items())
    message = f"The mean {name} of {pool.label} is {mean}; the gate is {gate}{', proven' if proven else ''}."
    if mean.missing and not allow_missing:
        return Verdict(
            FAILED, f"{message} It is missing in {pool.listed(mean.missing)}; allow_missing=True lets that pass."
        )
    on_a_limit = any(math.isclose(mean.mean, limit, rel_tol=_ROUNDING) for limit in stated.values())
    if not (limits.contains(mean.mean) or on_a_limit):
        return _missed(pool, mean, limits, message)
    if not proven:
        return Verdict(PASSED, message)
    facts = f"The mean {name} of {pool.label} is {number(mean.mean)} in {counted(mean.n, 'episode')}"
    return _prove(pool, mean, limits, bounds, f"{facts}; the gate is {gate}")


def _missed(pool: EpisodePool, mean: Mean, limits: Bounds, message: str) -> Verdict:
    if limits.contains(float(f"{mean.mean:.4g}")):
        message += f" Unrounded, the mean is {mean.mean!r}."
    too_low = limits.low is not None and mean.mean < limits.low
    order = (mean.values if too_low else -mean.values).argsort(kind="stable")
    return Verdict(FAILED, f"{message} Look at {pool.listed(order[: min(mean.n, 3)].tolist())}.")


def _prove(pool: EpisodePool, mean: Mean, limits: Bounds, bounds: Bounds, facts: str) -> Verdict:
    present = ~np.isnan(mean.values)
    pool.refuse_copies([row.digest for row, has in zip(pool.result.rows, present, strict=True) if has])
    sample = pool.result.sample(mean.values)
    proofs: list[MeanProof] = []
    if limits.low is not None:
        proofs.append(prove_at_least(sample, limits.low, bounds))
    if limits.high is not None:
        proofs.append(prove_at_most(sample, limits.high, bounds))
    found = " ".join(dict.fromkeys(proof.finding for proof in proofs)) + about_copies(sample)
    if assumptions := dict.fromkeys(proof.assumption for proof in proofs if proof.assumption):
        message = f"{facts}, with confidence."
        found += (
            f" That is approximate: {', and '.join(assumptions)}. A rare extreme value would not show. "
            "For a guarantee, give the values that the metric can take, as bounds=(low,high)."
        )
    else:
        message = f"{facts}, proven."
    unsettled = [proof for proof in proofs if not proof.holds]
    if not unsettled:
        return Verdict(PASSED, f"{message} {found}", note=found)
    needs = [proof.needed for proof in unsettled]
    needed = None if None in needs else max(filter(None, needs))
    return Verdict(FAILED, f"Undecided: {message} {found} {advice(pool, sample, needed)}")


def _could_have(pool: EpisodePool, name: str) -> bool:
    """Whether it is the policy's doing, and not the task's, that no episode has a metric."""
    of, success = BUILT_IN_METRICS.get(name, Kind(None)).of, pool.result.success
    never_solved = of == SOLVED and success is not None and not success.count
    return never_solved or (of == MOTION and "path_length_m" in pool.result.metrics)
