"""Which episodes are worth recording."""

from collections.abc import Mapping
from itertools import chain, islice, zip_longest

from ..evaluation.results import Result
from ..records.plan import BASELINE, POLICY
from ..records.recordings import BASELINE_RUN, FAILURE, LOWEST_REWARD, REGRESSION
from ..records.rows import Row

_SUCCESSES = 3


def choose(results: Mapping[str, Result], limit: int) -> list[tuple[str, Row, str]]:
    """(role, row, reason) for up to `limit` episodes, the most telling first.

    That is the worst failure of each kind, then regressions, then the next worst of each kind. The baseline's run of
    a regression follows it, and does not count as another episode.
    """
    policy, baseline = results[POLICY], results.get(BASELINE)
    groups = policy.failure_groups
    if not groups:
        lowest = sorted(policy.rows, key=lambda row: (not row.problem, row.total_reward))[: min(limit, _SUCCESSES)]
        return [(POLICY, row, FAILURE if row.problem else LOWEST_REWARD) for row in lowest]
    ranked = [row for rank in zip_longest(*(group.rows for group in groups)) for row in rank if row is not None]
    regressed = [row for row in ranked if baseline and baseline.rows[row.number].success]
    order = {row.number: row for row in chain(ranked[: len(groups)], regressed, ranked)}
    chosen = []
    for row in islice(order.values(), limit):
        if baseline and (twin := baseline.rows[row.number]).success:
            chosen += [(POLICY, row, REGRESSION), (BASELINE, twin, BASELINE_RUN)]
        else:
            chosen.append((POLICY, row, FAILURE))
    return chosen
