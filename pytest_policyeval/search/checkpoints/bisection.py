"""Finds the first checkpoint that got worse.

It scans them all in order. Halving the interval would miss a dip that recovers, and a run's first checkpoint is
usually untrained, so it is no reference.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.base.formatting import in_points
from pytest_policyeval.results.comparison import compare_success
from pytest_policyeval.results.result import Result
from pytest_policyeval.schema.choices import USUAL_FALL, AskedChoice, Bisection, Confirmation
from pytest_policyeval.schema.episode_result import ADD_SUCCESS_RULE
from pytest_policyeval.schema.significance import LEVEL
from pytest_policyeval.stats.paired.mcnemar import WORSE

from .contest import Contest, successes_in

# The seeds of the scan, for the usual fall.
_SCAN_SEEDS = 128
# A second look at a suspect, and its confirmation, have this many times the seeds of the scan.
_SECOND_LOOK_FACTOR = 2
_CONFIRMATION_FACTOR = 4
# A checkpoint is suspected if it lies this share of the fall below its reference.
_SUSPECT_SHARE = 0.75
_MOST_CONFIRMATIONS = 4


class Pair(NamedTuple):
    """The places of the two entrants that the run's report compares."""

    policy: int
    baseline: int


def bisect(
    contest: Contest, asked: AskedChoice, has_reference: bool, left_out: Sequence[str]
) -> tuple[Pair, Bisection]:
    """Return the pair to report, and the record of the search.

    Args:
        contest: The checkpoints, in the order of training.
        asked: The fall to look for, and the budget.
        has_reference: Whether the last entrant is no checkpoint of the run, but what each is compared with.
        left_out: The references of the checkpoints that have no place in that order.
    """
    scan = _Scan(contest, asked, has_reference)
    pair, confirmation = scan.first_fall()
    references = [entrant.reference for entrant in contest.entrants]
    bisection = Bisection(
        first_bad=references[pair.policy] if confirmation else None,
        last_good=references[pair.baseline] if confirmation else None,
        confirmation=confirmation,
        fall=asked.fall,
        against=references[-1] if has_reference else None,
        candidates=tuple(contest.candidate(entrant, scan.results[entrant]) for entrant in scan.checkpoints),
        left_out=tuple(left_out),
        episodes=contest.episodes,
        first_episodes=len(scan.results[0].rows),
    )
    return pair, bisection


class _Scan:
    """Runs every checkpoint on the same seeds, and then looks closer at those that seem worse."""

    def __init__(self, contest: Contest, asked: AskedChoice, has_reference: bool) -> None:
        self._contest = contest
        self._asked = asked
        everyone = range(len(contest.entrants))
        self.checkpoints = everyone[:-1] if has_reference else everyone
        self._given_reference = everyone[-1] if has_reference else None
        # A fall of half the size needs four times the seeds.
        self._seeds = max(_SCAN_SEEDS, math.ceil(_SCAN_SEEDS * (USUAL_FALL / asked.fall) ** 2 - 1e-9))
        self._failed_confirmations: list[str] = []
        scan = contest.cost(len(everyone), self._seeds)
        second_look = contest.cost(2, _SECOND_LOOK_FACTOR * self._seeds)
        # A confirmation also runs the checkpoint before the suspect.
        confirmation = contest.cost(3, _CONFIRMATION_FACTOR * self._seeds)
        least = scan + second_look + confirmation
        if asked.budget is not None and asked.budget < least:
            raise PolicyEvalError(
                f"a budget of {asked.budget:,} episodes is too small to find a fall of {in_points(asked.fall)} among "
                f"{len(self.checkpoints):,} checkpoints, which takes at least {least:,}. Give it more, or fewer "
                "checkpoints."
            )
        self.results = contest.run(everyone, self._seeds)
        self._refuse_without_successes()

    def _refuse_without_successes(self) -> None:
        rates = [result.success for result in self.results.values()]
        if None in rates:
            raise PolicyEvalError(
                f"a bisection looks for a fall in the success rate, and there is no success rule. {ADD_SUCCESS_RULE}"
            )
        if not any(rate and rate.count for rate in rates):
            raise PolicyEvalError(
                "no checkpoint succeeded in any episode, so no fall could have been found. Check the rules, and that "
                "the checkpoints are meant for this task."
            )

    def first_fall(self) -> tuple[Pair, Confirmation | None]:
        """Return the first bad checkpoint with the last good one, or without any, the last with its reference."""
        pair = Pair(0, 0)
        for checkpoint in self.checkpoints:
            reference = self._reference_of(checkpoint)
            if reference is None:
                continue
            pair = Pair(checkpoint, reference)
            if not self._is_far_below(pair, self.results):
                continue
            second_look = self._run(pair, _SECOND_LOOK_FACTOR)
            if self._is_far_below(pair, second_look) and (found := self._confirmed(pair)):
                return found
        return pair, None

    def _reference_of(self, checkpoint: int) -> int | None:
        if self._given_reference is not None:
            return self._given_reference
        return max(range(checkpoint), key=lambda each: (successes_in(self.results[each]), each), default=None)

    def _is_far_below(self, pair: Pair, results: Mapping[int, Result]) -> bool:
        gap = successes_in(results[pair.baseline]) - successes_in(results[pair.policy])
        return gap >= _SUSPECT_SHARE * self._asked.fall * len(results[pair.policy].rows)

    def _confirmed(self, pair: Pair) -> tuple[Pair, Confirmation] | None:
        """Test a suspect on fresh seeds. Only this step carries a guarantee."""
        name = self._contest.entrants[pair.policy].reference
        if len(self._failed_confirmations) == _MOST_CONFIRMATIONS:
            earlier = ", ".join(self._failed_confirmations)
            raise self._undecided(f"{earlier} seemed worse but were not shown to be, and {name} seems so too")
        previous = max(pair.policy - 1, 0)
        results = self._run(sorted({*pair, previous}), _CONFIRMATION_FACTOR)
        confirmation = self._test(pair, results)
        if confirmation is None:
            self._failed_confirmations.append(name)
            return None
        # After a slow decline, the checkpoint just before is hardly better.
        if self._test(Pair(pair.policy, previous), results):
            pair = Pair(pair.policy, previous)
        return pair, confirmation

    def _test(self, pair: Pair, results: Mapping[int, Result]) -> Confirmation | None:
        level = LEVEL / _MOST_CONFIRMATIONS
        plans = [replace(plan, level=level, suite_level=level, early_stop=False) for plan in self._contest.plans]
        policy, baseline = results[pair.policy], results[pair.baseline]
        comparison = compare_success(policy, baseline, plans)
        if comparison.verdict != WORSE:
            return None
        return Confirmation(
            reference=self._contest.entrants[pair.baseline].reference,
            episodes=len(policy.rows),
            succeeded=successes_in(policy),
            reference_succeeded=successes_in(baseline),
            p_value=comparison.p_value,
            approximate=comparison.approximate,
        )

    def _run(self, entrants: Sequence[int], times: int) -> dict[int, Result]:
        budget, seeds = self._asked.budget, times * self._seeds
        if budget is not None and self._contest.episodes + self._contest.cost(len(entrants), seeds) > budget:
            raise self._undecided(f"its budget of {budget:,} episodes ran out while a checkpoint still seemed worse")
        return self._contest.run(entrants, seeds)

    def _undecided(self, why: str) -> PolicyEvalError:
        return PolicyEvalError(
            f"the bisection is undecided: {why}. Give it a larger budget or another seed, or a pattern with fewer "
            "checkpoints."
        )
