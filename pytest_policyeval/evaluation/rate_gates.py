"""Gates on one rate."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..records.errors import NO_VALUE, PolicyEvalError
from ..records.rows import Row
from ..records.text import bound, counted, percent
from ..stats.overlap import thinned_rate
from ..stats.planning import episodes_to_prove
from ..stats.rates import clopper_pearson
from ..stats.sequential import follow_observed_rate, follow_proven_rate
from .certificate import Certificate, grade
from .pool import FAILED, PASSED, Pool, Seen, Verdict, alike, fresh_run
from .results import Rate, Result, rate_of


class Counted(NamedTuple):
    """What a rate is a rate of."""

    did: str
    holds: Callable[[Row], bool | None]
    absent: Callable[[Pool], PolicyEvalError]


SUCCESS = Counted("succeeded", lambda row: row.success, Pool.unjudged)
SAFETY = Counted("stayed safe", lambda row: row.safe, Pool.no_margins)


def gate_rate(pool: Pool, what: Counted, rate: float, proven: bool) -> Verdict:
    def holds(row: Row) -> bool:
        if (held := what.holds(row)) is None:
            raise what.absent(pool)
        return held

    if pool.stops_early(showing=proven):
        return _follow(pool, what, holds, rate, proven)
    seen = [Seen(place, row, None) for place, row in enumerate(pool.result.rows)]
    observed = rate_of(sum(holds(each.row) for each in seen), len(seen))
    return _fixed(pool, f"{pool.label} {what.did} in {observed}", observed, rate, proven, seen, holds)


def certificate_of(pool: Pool) -> Certificate:
    if pool.result.success is None:
        raise pool.unjudged()
    if (certificate := grade(pool.result)) is None:
        raise PolicyEvalError(f"{pool.label} has no certificate: {NO_VALUE}")
    return certificate


def gate_precision(pool: Pool, rate: float, proven: bool) -> Verdict:
    certificate = certificate_of(pool)
    if certificate.ungraded:
        return Verdict(FAILED, f"The value of {pool.label} was not finite in {pool.listed(certificate.ungraded)}.")
    if not (precision := certificate.precision).n:
        return Verdict(FAILED, f"{pool.label} certified no episode: its value was below 0 at every start.")
    seen = [Seen(place, row, None) for place, row in enumerate(pool.result.rows) if (row.value or 0) >= 0]
    facts = f"Of the episodes that {pool.label} certified, it succeeded in {precision}"
    return _fixed(pool, facts, precision, rate, proven, seen, lambda row: bool(row.success))


def _fixed(
    pool: Pool,
    facts: str,
    observed: Rate,
    rate: float,
    proven: bool,
    seen: Sequence[Seen],
    holds: Callable[[Row], bool],
) -> Verdict:
    message = _stated(facts, rate, proven)
    if proven:
        pool.refuse_copies([each.row.digest for each in seen])
    if observed.rate < rate:
        return Verdict(FAILED, f"{message} {_look_at(pool, seen, holds)}")
    if not proven:
        return Verdict(PASSED, message)
    held = {each.place: holds(each.row) for each in seen}
    effect = pool.overlap([held.get(place, math.nan) for place in range(pool.size)])
    low, _ = clopper_pearson(*thinned_rate(observed.count, observed.n, effect))
    shown = f"The {'exact ' if effect == 1 else ''}lower bound is {bound(low, up=False)}.{alike(effect)}"
    if low >= rate:
        return Verdict(PASSED, f"{message} {shown}", note=shown)
    more = _more(pool, observed, rate, effect * pool.size / observed.n)
    return Verdict(FAILED, f"Undecided: {message} {shown} {more}")


def _follow(pool: Pool, what: Counted, holds: Callable[[Row], bool], rate: float, proven: bool) -> Verdict:
    seen: list[Seen] = []
    hits = (holds(each.row) for each in pool.one_by_one(seen))
    if proven and 0 < rate < 1:
        met = follow_proven_rate(hits, pool.size, rate).met
    else:
        met = follow_observed_rate(hits, pool.size, rate, every=len(pool.plans)).met
    when, observed = pool.stop_after(seen), rate_of(sum(holds(each.row) for each in seen), len(seen))
    facts = f"{pool.label} {what.did} in {observed.count:,} of the first {counted(observed.n, 'episode')}"
    message = _stated(facts, rate, proven)
    if proven:
        pool.refuse_copies([each.row.digest for each in seen])
    # No run proves 100%.
    if proven and (met is None or (met and rate == 1)):
        return Verdict(FAILED, f"Undecided {when}: {message} {_more(pool, observed, rate)}")
    if proven:
        shown = f"The rate was shown to be {'at least' if met else 'below'} {percent(rate)} {when}."
    else:
        shown = f"That was settled {when}, whatever the others do."
    if met:
        return Verdict(PASSED, f"{message} {shown}", note=shown)
    return Verdict(FAILED, f"{message} {shown} {_look_at(pool, seen, holds)}")


def _stated(facts: str, rate: float, proven: bool) -> str:
    return f"{facts}; the gate is {'a proven ' if proven else ''}{percent(rate)}."


def _more(pool: Pool, observed: Rate, rate: float, episodes_for_each: float = 1) -> str:
    needed = episodes_to_prove(observed.rate, rate)
    return fresh_run(needed and round(needed * episodes_for_each), pool)


def _look_at(pool: Pool, seen: Sequence[Seen], holds: Callable[[Row], bool]) -> str:
    """The worst of each kind of failure comes first."""
    failures = [each for each in seen if not holds(each.row)]
    worst = {id(group.rows[0]) for group in Result([each.row for each in failures], ()).failure_groups}
    failures.sort(key=lambda each: id(each.row) not in worst)
    return f"Look at {pool.listed(each.place for each in failures)}."
