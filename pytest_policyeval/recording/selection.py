"""This module chooses the episodes that are worth recording."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from pytest_policyeval.results.result import Result, interleaved_failures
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

# This many episodes at most are recorded where none failed.
_MAX_SUCCESSES = 3


class Choice(NamedTuple):
    """A choice is one role's run of an episode, with the reason for recording it."""

    role: str
    row: EpisodeResult
    reason: str


def choose(results: Mapping[str, Result], limit: int | Sequence[int]) -> list[Choice]:
    """Return the episodes to record, the most informative first.

    The order is: unsafe episodes that the policy's certificate called safe, the worst failure of
    each set of missed checks, the worst of each finer kind, regressions, the next worst of each
    set, and other unsafe episodes. The baseline's run of a regression follows it, and does not
    count as another episode.

    Args:
        results: The evaluation's results, by role.
        limit: The most episodes to choose, or the numbers of the episodes that the user asked for.
    """
    policy = results[POLICY]
    if not isinstance(limit, int):
        numbers = [number for number in limit if number < len(policy.rows)]
        return [Choice(POLICY, policy.rows[number], ASKED_FOR) for number in numbers]
    unsafe = [row for row in policy.rows if row.safe is False]
    if not policy.failure_groups and not unsafe:
        return _lowest_rewards(policy, min(limit, _MAX_SUCCESSES))

    false_safe = [row for row in unsafe if row.value is not None and row.value >= 0]
    false_safe.sort(key=lambda row: row.value or 0, reverse=True)
    failures = interleaved_failures(policy)
    worst_of_each_kind = failures[: len(policy.failure_groups)]
    solved_by_baseline = _baseline_successes(results.get(BASELINE), failures)
    regressions = [row for row in failures if row.number in solved_by_baseline]
    finer_kinds: dict[object, EpisodeResult] = {}
    for row in chain(regressions, failures, unsafe):
        is_regression = row.number in solved_by_baseline
        kind = (frozenset(row.missed), row.ending, row.safe, is_regression)
        finer_kinds.setdefault(kind, row)
    ranked = chain(false_safe, worst_of_each_kind, finer_kinds.values(), regressions, failures, unsafe)
    # An episode keeps the first place at which it appears.
    ordered = {row.number: row for row in ranked}

    false_safe_numbers = {row.number for row in false_safe}
    chosen = []
    for row in list(ordered.values())[:limit]:
        if row.number in false_safe_numbers:
            reason = FALSE_SAFE
        elif row.number in solved_by_baseline:
            reason = REGRESSION
        elif row.success:
            reason = UNSAFE
        else:
            reason = FAILURE
        chosen.append(Choice(POLICY, row, reason))
        if row.number in solved_by_baseline:
            chosen.append(Choice(BASELINE, solved_by_baseline[row.number], BASELINE_RUN))
    return chosen


def _lowest_rewards(policy: Result, count: int) -> list[Choice]:
    """Choose among episodes of which none failed a rule, any simulation problems first."""
    rows = sorted(policy.rows, key=lambda row: (not row.problem, row.total_reward))
    return [Choice(POLICY, row, FAILURE if row.problem else LOWEST_REWARD) for row in rows[:count]]


def _baseline_successes(baseline: Result | None, failures: Sequence[EpisodeResult]) -> dict[int, EpisodeResult]:
    """Return the baseline's run of each of these episodes that it solved, by episode number."""
    if baseline is None:
        return {}
    runs = [baseline.rows[row.number] for row in failures if row.is_paired_with(baseline.rows[row.number])]
    return {run.number: run for run in runs if run.success}
