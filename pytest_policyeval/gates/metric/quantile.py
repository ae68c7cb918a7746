"""The gate on a quantile of one metric.

Each limit is judged as a rate: that of the episodes on its passing side. A lower limit is judged
as an upper limit on the negated values, and `sign` is then -1.
"""

import math
from typing import NamedTuple

import numpy as np

from pytest_policyeval.base.formatting import counted, number, percent
from pytest_policyeval.gates.pool import FAILED, PASSED, EpisodePool, Verdict
from pytest_policyeval.gates.rate import episodes_for_rate
from pytest_policyeval.gates.undecided import about_copies, advice
from pytest_policyeval.results.result import Mean
from pytest_policyeval.schema.bounds import Bounds
from pytest_policyeval.stats.quantiles import flags_at_most, observed_quantile, quantile_upper_bound
from pytest_policyeval.stats.samples import Floats


class _Limit(NamedTuple):
    """One limit on the quantile, in the form of an upper limit."""

    sign: int
    highest: float
    # The share of the episodes that must be at most `highest`.
    share: float
    # For each episode: its value times `sign`, infinity for a miss, or NaN if it does not count.
    values: Floats

    @property
    def counted_values(self) -> Floats:
        return self.values[~np.isnan(self.values)]

    @property
    def observed(self) -> float:
        return observed_quantile(self.counted_values, self.share)

    def shown(self, value: float) -> str:
        """Format one of `values` in the metric's own sign, and never as if it were across the limit."""
        # Adding 0 turns a negative zero into a plain one.
        own = self.sign * value + 0.0
        if (float(number(value).replace(",", "")) <= self.highest) != (value <= self.highest):
            return repr(own)
        return number(own)


def gate_quantile(
    pool: EpisodePool, name: str, quantile: float, limits: Bounds, proven: bool, allow_missing: bool
) -> Verdict:
    """Judge a quantile of a metric that some episode has. See `Evaluation.require_metric`."""
    metric = pool.result.metrics[name]
    misses = _misses(pool, metric, allow_missing)
    sides = []
    if limits.low is not None:
        sides.append(_Limit(-1, -limits.low, 1 - quantile, _with_misses(-metric.values, misses)))
    if limits.high is not None:
        sides.append(_Limit(1, limits.high, quantile, _with_misses(metric.values, misses)))

    subject = f"The {quantile:g} quantile of {name} of {pool.label}"
    remarks = _about_missing(pool, metric, misses)
    verdicts = []
    for limit in sides:
        verdicts.append(_judge_observed(pool, limit, _facts(subject, limit, proven) + remarks))
    if proven and all(verdict.status == PASSED for verdict in verdicts):
        verdicts = [_prove(pool, limit, verdict) for limit, verdict in zip(sides, verdicts, strict=True)]
    for verdict in verdicts:
        if verdict.status == FAILED:
            return verdict
    # Reports show only a metric's mean, so they get the whole message as a note.
    message = " ".join(verdict.message for verdict in verdicts)
    return Verdict(PASSED, message, note=message)


def _misses(pool: EpisodePool, metric: Mean, allow_missing: bool) -> list[int]:
    """Return the episodes that lack the metric, and count as beyond every limit."""
    if allow_missing:
        # Leaving out a simulation problem would let a blow-up improve the quantile.
        return [index for index in metric.missing if pool.result.rows[index].problem]
    return list(metric.missing)


def _with_misses(values: Floats, misses: list[int]) -> Floats:
    marked = values.copy()
    marked[misses] = math.inf
    return marked


def _about_missing(pool: EpisodePool, metric: Mean, misses: list[int]) -> str:
    """Return sentences, with a space before them, on the episodes that lack the metric."""
    problems = sum(bool(pool.result.rows[index].problem) for index in misses)
    text = ""
    if problems:
        text += f" The misses include {counted(problems, 'simulation problem')}."
    if len(misses) > problems:
        lacking = counted(len(misses) - problems, "episode")
        text += f" The misses include {lacking} without the metric; allow_missing=True leaves those out."
    if left_out := len(metric.values) - metric.n - len(misses):
        text += f" That leaves out {counted(left_out, 'episode')} without the metric."
    return text


def _facts(subject: str, limit: _Limit, proven: bool) -> str:
    values = limit.counted_values
    within = int((values <= limit.highest).sum())
    side = "at most" if limit.sign > 0 else "at least"
    observed = "missing"
    if math.isfinite(limit.observed):
        observed = limit.shown(limit.observed)
    needed = percent(limit.share)
    if proven:
        needed = f"a proven {needed}"
    return (
        f"{subject} is {observed}; the gate is {side} {limit.sign * limit.highest:g}. "
        f"That needs {needed} of the episodes within the limit, and {within:,} of {len(values):,} are."
    )


def _judge_observed(pool: EpisodePool, limit: _Limit, facts: str) -> Verdict:
    if limit.observed <= limit.highest:
        return Verdict(PASSED, facts)
    beyond = np.flatnonzero(limit.values > limit.highest)
    worst_first = beyond[(-limit.values[beyond]).argsort(kind="stable")]
    return Verdict(FAILED, f"{facts} Look at {pool.listed(worst_first.tolist())}.")


def _prove(pool: EpisodePool, limit: _Limit, observed: Verdict) -> Verdict:
    """Judge whether the true quantile is shown to be within a limit that the observed one met."""
    counted_rows = np.flatnonzero(~np.isnan(limit.values)).tolist()
    pool.refuse_copies([pool.result.rows[index].digest for index in counted_rows])
    flags = pool.result.sample(flags_at_most(limit.values, limit.highest))
    bound = quantile_upper_bound(flags.with_values(limit.values.reshape(flags.values.shape)), limit.share)
    side = "upper" if limit.sign > 0 else "lower"
    finding = f"These episodes give the quantile no {side} bound."
    if math.isfinite(bound):
        finding = f"The quantile's exact {side} bound is {limit.shown(bound)}."
    message = f"{observed.message} {finding}{about_copies(flags)}"
    if bound <= limit.highest:
        return Verdict(PASSED, message)
    return Verdict(FAILED, f"Undecided: {message} {advice(pool, flags, episodes_for_rate(flags, limit.share))}")
