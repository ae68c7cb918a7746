"""The gates on one rate: success, safety, and the precision of a value function."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import tee
from typing import NamedTuple

from pytest_policyeval.base.errors import NO_VALUE, PolicyEvalError
from pytest_policyeval.base.formatting import bound, counted, percent
from pytest_policyeval.results.certificate import Certificate, grade
from pytest_policyeval.results.result import Result
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.schema.plan import horizon_share
from pytest_policyeval.schema.significance import LEVEL
from pytest_policyeval.stats.intervals import rate_lower_bound
from pytest_policyeval.stats.sample_size import episodes_for_bet, episodes_to_prove
from pytest_policyeval.stats.samples import Sample
from pytest_policyeval.stats.sequential.evaluation import follow_observed_rate, follow_proven_rate
from pytest_policyeval.stats.sequential.suite import follow_suite_rate

from .pool import FAILED, PASSED, EpisodePool, EpisodeValue, Pair, Verdict
from .undecided import about_copies, advice


class RateKind(NamedTuple):
    """What a rate counts."""

    # The verb for messages, such as "succeeded".
    verb: str
    # Returns the episode's flag, or None if the evaluation has no such rate.
    flag_of: Callable[[EpisodeResult], bool | None]
    error_if_absent: Callable[[EpisodePool], PolicyEvalError]

    def holds(self, pool: EpisodePool, row: EpisodeResult) -> bool:
        flag = self.flag_of(row)
        if flag is None:
            raise self.error_if_absent(pool)
        return flag


SUCCESS = RateKind("succeeded", lambda row: row.success, EpisodePool.no_success_rule)
SAFETY = RateKind("stayed safe", lambda row: row.safe, EpisodePool.no_margins)


def gate_rate(pool: EpisodePool, kind: RateKind, rate: float, proven: bool) -> Verdict:
    """Judge whether the observed rate, or with `proven` its lower bound, is at least `rate`."""
    if pool.stops_early:
        verdict = _sequential_verdict(pool, kind, rate, proven)
        if verdict is not None:
            return verdict
    flags = [float(kind.holds(pool, row)) for row in pool.result.rows]
    level = LEVEL * horizon_share(pool.plans)
    return fixed_size_verdict(pool, f"{pool.label} {kind.verb} in", flags, rate, proven, level)


def certificate_of(pool: EpisodePool) -> Certificate:
    """Return the pool's certificate, or raise an error that says why it has none."""
    if pool.result.success is None:
        raise pool.no_success_rule()
    certificate = grade(pool.result)
    if certificate is None:
        raise PolicyEvalError(f"{pool.label} has no certificate: {NO_VALUE}")
    return certificate


def gate_precision(pool: EpisodePool, rate: float, proven: bool) -> Verdict:
    """Judge the success rate of the episodes that the value function certified."""
    certificate = certificate_of(pool)
    if certificate.ungraded:
        return Verdict(FAILED, f"The value of {pool.label} was not finite in {pool.listed(certificate.ungraded)}.")
    if not certificate.precision.n:
        return Verdict(FAILED, f"{pool.label} certified no episode: its value was below 0 at every start.")
    flags = [_success_if_certified(row) for row in pool.result.rows]
    opening = f"Of the episodes that {pool.label} certified, it succeeded in"
    return fixed_size_verdict(pool, opening, flags, rate, proven, LEVEL)


def _success_if_certified(row: EpisodeResult) -> float:
    if (row.value or 0) >= 0:
        return float(bool(row.success))
    return math.nan


def fixed_size_verdict(
    pool: EpisodePool, opening: str, flags: Sequence[float], rate: float, proven: bool, level: float
) -> Verdict:
    """Judge a rate on all the episodes.

    Args:
        pool: The episodes.
        opening: The words that come before the observed rate in the message.
        flags: 1 or 0 for each episode, or NaN for one that does not count.
        rate: The required rate.
        proven: Whether the lower confidence bound must reach it too.
        level: The one-sided significance level of that bound.
    """
    rows = pool.result.rows
    observed = pool.result.rate(flags)
    message = _with_requirement(f"{opening} {observed}", rate, proven)
    if proven:
        digests = [row.digest for row, flag in zip(rows, flags, strict=True) if not math.isnan(flag)]
        pool.refuse_copies(digests)
    if observed.rate < rate:
        failures = [Pair(index, rows[index], None) for index, flag in enumerate(flags) if flag == 0]
        return Verdict(FAILED, f"{message} {_point_to_failures(pool, failures)}")
    if not proven:
        return Verdict(PASSED, message)

    sample = pool.result.sample(flags)
    low = rate_lower_bound(sample, level)
    if (low >= rate) != (observed.low >= rate):
        # The reported interval does not decide the gate, and here it would seem to contradict it.
        without_interval = replace(observed, low=math.nan, high=math.nan)
        message = _with_requirement(f"{opening} {without_interval}", rate, proven)
    finding = f"The exact lower bound is {bound(low, up=False)}.{about_copies(sample)}"
    if low >= rate:
        return Verdict(PASSED, f"{message} {finding}", note=finding)
    return Verdict(FAILED, f"Undecided: {message} {finding} {_advice(pool, sample, rate)}")


def _sequential_verdict(pool: EpisodePool, kind: RateKind, rate: float, proven: bool) -> Verdict | None:
    """Read episodes until the gate is settled. Return None if the fixed-size test is to decide."""
    seen: list[Pair] = []
    readings = pool.readings(seen, lambda pair: kind.holds(pool, pair.row), paired=False)
    # No run proves 100%, and every run proves 0.
    if not proven or rate in (0, 1):
        met = follow_observed_rate(_hits(readings), pool.size, rate, every=len(pool.plans)).met
        if proven and met and rate == 1:
            return None
    elif pool.is_pooled:
        met = follow_suite_rate(pool.rounds_before_horizon(readings), rate)
        if met is None:
            return None
    else:
        for_hits, for_copies = tee(readings)
        copies = (reading.is_copy for reading in for_copies)
        met = follow_proven_rate(_hits(for_hits), pool.size, rate, copies=copies).met
    return _verdict_at_stop(pool, kind, rate, proven, seen, met)


def _hits(readings: Iterator[EpisodeValue]) -> Iterator[bool]:
    return (bool(reading.value) for reading in readings)


def _verdict_at_stop(
    pool: EpisodePool, kind: RateKind, rate: float, proven: bool, seen: Sequence[Pair], met: bool | None
) -> Verdict:
    """Word the result of a sequential test. `met` is None if it ran out of episodes."""
    when = pool.stop_after(seen)
    failures = [pair for pair in seen if not kind.holds(pool, pair.row)]
    hits = len(seen) - len(failures)
    facts = f"{pool.label} {kind.verb} in {hits:,} of the first {counted(len(seen), 'episode')}"
    message = _with_requirement(facts, rate, proven)
    if proven:
        pool.refuse_copies([pair.row.digest for pair in seen])
    if met is None:
        sample = pool.result.sample([kind.holds(pool, row) for row in pool.result.rows])
        message += about_copies(sample)
        return Verdict(FAILED, f"Undecided {when}: {message} {_advice(pool, sample, rate)}")
    if not proven:
        finding = f"That was settled {when}, whatever the others do."
    elif met:
        finding = f"The rate was shown to be at least {percent(rate)} {when}."
    else:
        finding = f"The rate was shown to be below {percent(rate)} {when}."
    if met:
        return Verdict(PASSED, f"{message} {finding}", note=finding)
    return Verdict(FAILED, f"{message} {finding} {_point_to_failures(pool, failures)}")


def _with_requirement(facts: str, rate: float, proven: bool) -> str:
    if proven:
        return f"{facts}; the gate is a proven {percent(rate)}."
    return f"{facts}; the gate is {percent(rate)}."


def episodes_for_rate(sample: Sample, rate: float) -> int | None:
    """Return the episodes needed to prove `rate`, if 1s and 0s go on as in this sample."""
    if sample.is_correlated:
        return episodes_for_bet(sample, 0, rate)
    return episodes_to_prove(float(sample.present.mean()), rate)


def _advice(pool: EpisodePool, sample: Sample, rate: float) -> str:
    return advice(pool, sample, episodes_for_rate(sample, rate))


def _point_to_failures(pool: EpisodePool, failures: Sequence[Pair]) -> str:
    """Name the failed episodes, starting with the worst of each kind of failure."""
    groups = Result([pair.row for pair in failures], ()).failure_groups
    worst = {id(group.rows[0]) for group in groups}
    ordered = sorted(failures, key=lambda pair: id(pair.row) not in worst)
    return f"Look at {pool.listed(pair.position for pair in ordered)}."
