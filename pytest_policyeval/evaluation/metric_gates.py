"""The gate on one metric's mean."""

import math
import numbers
from collections.abc import Mapping

import numpy as np

from ..records.errors import PolicyEvalError
from ..records.metric_kinds import BUILT_IN_METRICS, SOLVED, SOUND, Kind
from ..records.text import number
from ..stats.overlap import thinned_rate, widened
from ..stats.planning import episodes_for_mean
from ..stats.rates import clopper_pearson
from .named import Named
from .pool import FAILED, PASSED, Pool, Verdict, alike, fresh_run
from .results import Mean

# A bootstrap of fewer values is too narrow to be called a proof.
_FEWEST_TO_PROVE = 30


def metrics_of(pool: Pool) -> Mapping[str, Mean]:
    return Named("metric", pool.result.metrics, pool.label)


def gate_metric(
    pool: Pool, name: str, at_least: float | None, at_most: float | None, proven: bool, allow_missing: bool
) -> Verdict:
    limits = {words: limit for words, limit in (("at least", at_least), ("at most", at_most)) if limit is not None}
    if not limits or not all(isinstance(limit, numbers.Real) and math.isfinite(limit) for limit in limits.values()):
        raise PolicyEvalError(f"require_metric({name!r}) needs a finite at_least or at_most.")
    metrics = metrics_of(pool)
    if name == "safe_failure" and "safety_events" in metrics and all(row.success for row in pool.result.rows):
        return Verdict(PASSED, f"{pool.label} never failed, so there is no safe_failure to gate.")
    if name not in metrics and _could_have(pool, name):
        return Verdict(FAILED, f"No episode of {pool.label} has {name}.")
    mean = metrics[name]
    gate = " and ".join(f"{words} {limit:g}" for words, limit in limits.items()) + (", proven" if proven else "")
    message = f"The mean {name} of {pool.label} is {mean}; the gate is {gate}."
    if mean.missing and not allow_missing:
        return Verdict(
            FAILED, f"{message} It is missing in {pool.listed(mean.missing)}; allow_missing=True lets that pass."
        )
    lowest, highest = -math.inf if at_least is None else at_least, math.inf if at_most is None else at_most
    if lowest <= mean.mean <= highest:
        return _prove(pool, mean, lowest, highest, message) if proven else Verdict(PASSED, message)
    furthest = (mean.values if mean.mean < lowest else -mean.values).argsort(kind="stable")[: min(mean.n, 3)]
    return Verdict(FAILED, f"{message} Look at {pool.listed(furthest.tolist())}.")


def _prove(pool: Pool, mean: Mean, lowest: float, highest: float, message: str) -> Verdict:
    present = ~np.isnan(mean.values)
    pool.refuse_copies([row.digest for row, has in zip(pool.result.rows, present, strict=True) if has])
    values, effect = mean.values[present], pool.overlap(mean.values)
    yes_or_no = bool(np.isin(values, (0, 1)).all())
    # Values that are all 0 or 1 may be a rate, and a bootstrap of 50 zeros has no width.
    if yes_or_no:
        ones = int(values.sum())
        low = clopper_pearson(*thinned_rate(ones, mean.n, effect))[0]
        high = 1 - clopper_pearson(*thinned_rate(mean.n - ones, mean.n, effect))[0]
    else:
        low, high = (widened(mean.mean, limit, effect) for limit in (mean.low, mean.high))
    kind = "exact" if yes_or_no and effect == 1 else "likely"
    shown = f"The {kind} range is {number(low)} to {number(high)}.{alike(effect)}"
    if not yes_or_no and mean.n < _FEWEST_TO_PROVE:
        shown = f"It takes {_FEWEST_TO_PROVE} values to bound a mean."
    elif lowest <= low and high <= highest:
        return Verdict(PASSED, f"{message} {shown}", note=shown)
    room = min(mean.mean - lowest, highest - mean.mean)
    needed = episodes_for_mean(room, math.sqrt(room) if yes_or_no and low * (1 - high) == 0 else float(values.std()))
    scaled = needed and math.ceil(max(needed, _FEWEST_TO_PROVE) * effect * pool.size / mean.n)
    return Verdict(FAILED, f"Undecided: {message} {shown} {fresh_run(scaled, pool)}")


def _could_have(pool: Pool, name: str) -> bool:
    """Whether it is the policy's doing, and not the task's, that no episode has a metric."""
    of, success = BUILT_IN_METRICS.get(name, Kind(None)).of, pool.result.success
    never_solved = of == SOLVED and success is not None and not success.count
    return never_solved or (of == SOUND and "path_length_m" in pool.result.metrics)
