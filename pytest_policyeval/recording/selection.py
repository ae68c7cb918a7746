"""Which episodes are worth recording."""

from collections.abc import Mapping, Sequence
from itertools import chain, islice, zip_longest

from pytest_policyeval.results.result import Result
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.schema.plan import BASELINE, POLICY
from pytest_policyeval.schema.recordings import (
    ASKED_FOR,
    BASELINE_RUN,
    FAILURE,
    FALSE_SAFE,
    LOWEST_REWARD,
    REGRESSION,
    UNSAFE,
)

_SUCCESSES = 3


def choose(results: Mapping[str, Result], limit: int | Sequence[int]) -> list[tuple[str, EpisodeResult, str]]:
    """(role, row, reason) for up to `limit` episodes, the most telling first.

    That is the unsafe episodes that the policy's certificate called safe, then the worst failure of each kind, then
    regressions, then the next worst of each kind. The baseline's run of a regression follows it, and does not count as
    another episode.
    """
    policy, baseline = results[POLICY], results.get(BASELINE)
    if not isinstance(limit, int):
        return [(POLICY, policy.rows[number], ASKED_FOR) for number in limit if number < len(policy.rows)]
    groups = policy.failure_groups
    believed = [row for row in policy.rows if row.safe is False and row.value is not None and row.value >= 0]
    false_safe = {row.number: row for row in sorted(believed, key=lambda row: -(row.value or 0))}
    unsafe = [row for row in policy.rows if row.safe is False]
    if not groups and not unsafe:
        lowest = sorted(policy.rows, key=lambda row: (not row.problem, row.total_reward))[: min(limit, _SUCCESSES)]
        return [(POLICY, row, FAILURE if row.problem else LOWEST_REWARD) for row in lowest]
    ranked = [row for rank in zip_longest(*(group.rows for group in groups)) for row in rank if row is not None]
    regressed = [row for row in ranked if baseline and baseline.rows[row.number].success]
    order = {row.number: row for row in chain(false_safe.values(), ranked[: len(groups)], regressed, ranked, unsafe)}
    chosen = []
    for row in islice(order.values(), limit):
        twin = baseline.rows[row.number] if baseline and not row.success else None
        reason = REGRESSION if twin and twin.success else UNSAFE if row.success else FAILURE
        chosen.append((POLICY, row, FALSE_SAFE if row.number in false_safe else reason))
        chosen += [(BASELINE, twin, BASELINE_RUN)] if twin and twin.success else []
    return chosen
