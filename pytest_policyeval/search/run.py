"""Runs a whole search: its rounds, the confirmation of a regression, and the shrinking of what it finds."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from pytest_policyeval.schema.cases.case import unused_name
from pytest_policyeval.schema.conditions.base import Value
from pytest_policyeval.schema.plan import EvaluationPlan
from pytest_policyeval.schema.searches import CONFIRMING, FoundCase, SearchPlan, SearchResult

from .cases import case_of
from .rounds import Failure, Rounds
from .simulate import Simulate
from .space import Point, Space
from .trials import Trials, is_worse

_MOST_CASES = 3
# A duplicate is a failure that shrinks to known causes. After this many, a search shrinks only the failures that
# repeated on all their screening seeds. After twice as many, it ends.
_MOST_DUPLICATES = 3
_MOST_SCREENED = 48
_SCREENING_SEEDS = 4
_CONFIRMING_SEEDS = 64


class _Suspect(NamedTuple):
    failure: Failure
    point: Point
    # How many of its screening seeds failed too.
    repeats: int


def run_search(
    plan: EvaluationPlan, search: SearchPlan, simulate: Simulate, on_round: Callable[[int], None]
) -> SearchResult:
    """Search an evaluation's conditions.

    Args:
        plan: The evaluation.
        search: What to look for, and for how long.
        simulate: What runs the batches.
        on_round: Is told before each round how many episodes of the budget are left.
    """
    space = Space(plan.varied)
    trials = Trials(plan, simulate, paired=search.regression)
    rounds = Rounds(plan, search, space, trials)
    cases = _Cases(space)
    found_after = None
    unconfirmed = 0
    while rounds.left and not cases.are_enough:
        on_round(rounds.left)
        found = rounds.run_next(cases.is_explained)
        failures = [failure for failure in found if not cases.is_explained(failure.trial.row.conditions)]
        suspects = _most_repeating_first(failures[:_MOST_SCREENED], space, trials)
        if search.regression:
            unconfirmed += len(failures)
            # Each round has one test, with an equal share of the level.
            suspects = [each for each in suspects[:1] if _is_confirmed(each, trials, plan.level / rounds.count)]
            failures = [each.failure for each in suspects]
        if failures and found_after is None:
            found_after = min(failure.after for failure in failures)
        for suspect in suspects:
            if cases.may_gain_from(suspect):
                cases.add(case_of(suspect.failure.trial, space, trials), suspect.point)
    return SearchResult(
        plan=search,
        guide=rounds.guide.label,
        looked=rounds.looked,
        found_after=found_after,
        unconfirmed=0 if cases.found else unconfirmed,
        cases=tuple(cases.found),
        batches=tuple(trials.batches),
    )


def _most_repeating_first(failures: Sequence[Failure], space: Space, trials: Trials) -> list[_Suspect]:
    """Try each failure's conditions on a few fresh seeds, so that those which fail by chance do not hide the others."""
    points = [space.point_of(failure.trial.row.conditions) for failure in failures]
    counts = trials.failures(points, _SCREENING_SEEDS, CONFIRMING)
    return sorted(map(_Suspect, failures, points, counts), key=lambda suspect: -suspect.repeats)


def _is_confirmed(suspect: _Suspect, trials: Trials, level: float) -> bool:
    (pairs,) = trials.in_own_batches([suspect.point], _CONFIRMING_SEEDS, CONFIRMING)
    return is_worse(pairs, level)


class _Cases:
    """The cases so far, no one of which has all the causes of another."""

    def __init__(self, space: Space) -> None:
        self.found: list[FoundCase] = []
        self._space = space
        # Each holds values of some causes. A failure like one of these is taken to be known.
        self._regions: list[Point] = []
        self._duplicates = 0

    @property
    def are_enough(self) -> bool:
        # Where every seed fails at nominal values, no condition can be a cause.
        always_fails = any(not case.causes and case.tally.failed == case.tally.episodes for case in self.found)
        return always_fails or len(self.found) == _MOST_CASES or self._duplicates == 2 * _MOST_DUPLICATES

    def is_explained(self, point: Point) -> bool:
        """Return whether a failure at this point would probably shrink to a known case."""
        return any(self._space.is_like(point, region) for region in self._regions)

    def may_gain_from(self, suspect: _Suspect) -> bool:
        """Return whether a failure is worth shrinking."""
        if self.are_enough or self.is_explained(suspect.point):
            return False
        return self._duplicates < _MOST_DUPLICATES or suspect.repeats == _SCREENING_SEEDS

    def add(self, case: FoundCase, found_at: Point) -> None:
        """Keep the case that a failure shrank to, if its causes are new."""
        if case.causes:
            self._regions.append({name: case.conditions[name] for name in case.causes})
        if any(self._covers(known, case) for known in self.found):
            self._duplicates += 1
            if case.causes:
                self._regions.append({name: found_at[name] for name in case.causes})
            return
        self.found = [known for known in self.found if not self._covers(case, known)]
        name = unused_name(case.name, [known.name for known in self.found])
        self.found.append(replace(case, name=name))

    def _covers(self, simpler: FoundCase, other: FoundCase) -> bool:
        """Return whether `other` has nothing to add to `simpler`."""
        if not simpler.causes:
            return not other.causes
        if other.is_rare:
            return self._space.is_like(other.conditions, {name: simpler.conditions[name] for name in simpler.causes})
        return self._sides(simpler) <= self._sides(other)

    def _sides(self, case: FoundCase) -> set[tuple[str, Value]]:
        return {(name, self._space.side(case.conditions, name)) for name in case.causes}
