"""Gates on one rate."""

import math
from collections.abc import Callable, Sequence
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

from .pool import FAILED, PASSED, EpisodePool, Pair, Verdict
from .undecided import about_copies, advice


class Counted(NamedTuple):
    """What a rate is a rate of."""

    did: str
    holds: Callable[[EpisodeResult], bool | None]
    absent: Callable[[EpisodePool], PolicyEvalError]


SUCCESS = Counted("succeeded", lambda row: row.success, EpisodePool.unjudged)
SAFETY = Counted("stayed safe", lambda row: row.safe, EpisodePool.no_margins)


def gate_rate(pool: EpisodePool, what: Counted, rate: float, proven: bool) -> Verdict:
    def holds(row: EpisodeResult) -> bool:
        if (held := what.holds(row)) is None:
            raise what.absent(pool)
        return held

    if pool.stops_early and (verdict := _follow(pool, what, holds, rate, proven)):
        return verdict
    flags = [float(holds(row)) for row in pool.result.rows]
    return _fixed(pool, f"{pool.label} {what.did} in", flags, rate, proven, LEVEL * horizon_share(pool.plans))


def certificate_of(pool: EpisodePool) -> Certificate:
    if pool.result.success is None:
        raise pool.unjudged()
    if (certificate := grade(pool.result)) is None:
        raise PolicyEvalError(f"{pool.label} has no certificate: {NO_VALUE}")
    return certificate


def gate_precision(pool: EpisodePool, rate: float, proven: bool) -> Verdict:
    certificate = certificate_of(pool)
    if certificate.ungraded:
        return Verdict(FAILED, f"The value of {pool.label} was not finite in {pool.listed(certificate.ungraded)}.")
    if not certificate.precision.n:
        return Verdict(FAILED, f"{pool.label} certified no episode: its value was below 0 at every start.")
    flags = [float(bool(row.success)) if (row.value or 0) >= 0 else math.nan for row in pool.result.rows]
    return _fixed(pool, f"Of the episodes that {pool.label} certified, it succeeded in", flags, rate, proven, LEVEL)


def _fixed(pool: EpisodePool, opening: str, flags: Sequence[float], rate: float, proven: bool, level: float) -> Verdict:
    """`flags` has a 1 or a 0 for each episode, or NaN for one that does not count."""
    rows, observed = pool.result.rows, pool.result.rate(flags)
    message = _stated(f"{opening} {observed}", rate, proven)
    if proven:
        pool.refuse_copies([row.digest for row, flag in zip(rows, flags, strict=True) if not math.isnan(flag)])
    if observed.rate < rate:
        failures = [Pair(place, rows[place], None) for place, flag in enumerate(flags) if flag == 0]
        return Verdict(FAILED, f"{message} {_look_at(pool, failures)}")
    if not proven:
        return Verdict(PASSED, message)
    sample = pool.result.sample(flags)
    low = rate_lower_bound(sample, level)
    if (low >= rate) != (observed.low >= rate):
        # The likely range is not the one that decides, and here it would seem to say otherwise.
        message = _stated(f"{opening} {replace(observed, low=math.nan, high=math.nan)}", rate, proven)
    shown = f"The exact lower bound is {bound(low, up=False)}.{about_copies(sample)}"
    if low >= rate:
        return Verdict(PASSED, f"{message} {shown}", note=shown)
    return Verdict(FAILED, f"Undecided: {message} {shown} {_advice(pool, sample, rate)}")


def _follow(
    pool: EpisodePool, what: Counted, holds: Callable[[EpisodeResult], bool], rate: float, proven: bool
) -> Verdict | None:
    """Run the sequential test. Returns None where the fixed test is to decide."""
    seen: list[Pair] = []
    readings = pool.readings(seen, lambda each: holds(each.row), paired=False)
    # No run proves 100%, and any proves 0.
    if not proven or rate in (0, 1):
        hits = (bool(reading.value) for reading in readings)
        met = follow_observed_rate(hits, pool.size, rate, every=len(pool.plans)).met
        if proven and met and rate == 1:
            return None
    elif pool.is_pooled:
        met = follow_suite_rate(pool.rounds_before_horizon(readings), rate)
        if met is None:
            return None
    else:
        for_hits, for_copies = tee(readings)
        hits = (bool(reading.value) for reading in for_hits)
        met = follow_proven_rate(hits, pool.size, rate, copies=(reading.is_copy for reading in for_copies)).met
    when = pool.stop_after(seen)
    failures = [each for each in seen if not holds(each.row)]
    facts = f"{pool.label} {what.did} in {len(seen) - len(failures):,} of the first {counted(len(seen), 'episode')}"
    message = _stated(facts, rate, proven)
    if proven:
        pool.refuse_copies([each.row.digest for each in seen])
    if met is None:
        sample = pool.result.sample([holds(row) for row in pool.result.rows])
        return Verdict(FAILED, f"Undecided {when}: {message}{about_copies(sample)} {_advice(pool, sample, rate)}")
    if proven:
        shown = f"The rate was shown to be {'at least' if met else 'below'} {percent(rate)} {when}."
    else:
        shown = f"That was settled {when}, whatever the others do."
    if met:
        return Verdict(PASSED, f"{message} {shown}", note=shown)
    return Verdict(FAILED, f"{message} {shown} {_look_at(pool, failures)}")


def _stated(facts: str, rate: float, proven: bool) -> str:
    return f"{facts}; the gate is {'a proven ' if proven else ''}{percent(rate)}."


def episodes_for_rate(sample: Sample, rate: float) -> int | None:
    """Return the episodes that it would take to prove `rate`, if values of 1 and 0 go on as in this sample."""
    if sample.is_correlated:
        return episodes_for_bet(sample, 0, rate)
    return episodes_to_prove(float(sample.present.mean()), rate)


def _advice(pool: EpisodePool, sample: Sample, rate: float) -> str:
    return advice(pool, sample, episodes_for_rate(sample, rate))


def _look_at(pool: EpisodePool, failures: Sequence[Pair]) -> str:
    """The worst of each kind of failure comes first."""
    worst = {id(group.rows[0]) for group in Result([each.row for each in failures], ()).failure_groups}
    ordered = sorted(failures, key=lambda each: id(each.row) not in worst)
    return f"Look at {pool.listed(each.place for each in ordered)}."
