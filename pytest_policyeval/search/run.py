"""Runs a whole search: its rounds, the confirmation of a regression, and the shrinking of what it finds."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from pytest_policyeval.schema.cases.case import unused_name
from pytest_policyeval.schema.conditions.base import Value
from pytest_policyeval.schema.plan import EvaluationPlan
from pytest_policyeval.schema.searches import CONFIRMING, FoundCase, SearchPlan, SearchResult, Trial
from pytest_policyeval.stats.paired.mcnemar import p_at_most

from .cases import case_of
from .rounds import Failure, Rounds
from .space import Point, Space
from .trials import Simulate, Trials, failures_in

_MOST_CASES = 3
# It ends once this many failures have shrunk to a cause that it knew already.
_MOST_REPEATS = 3
_CONFIRMING_SEEDS = 64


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
        failures = [each for each in rounds.run_next(cases.explain) if not cases.explain(each.trial.row.conditions)]
        if search.regression:
            unconfirmed += len(failures)
            # Each round has one test, with an equal share of the level.
            failures = _confirmed(failures[:1], space, trials, plan.level / rounds.count)
        if failures and found_after is None:
            found_after = min(failure.after for failure in failures)
        for trial, _ in failures:
            if not cases.are_enough and not cases.explain(trial.row.conditions):
                cases.add(case_of(trial, space, trials), trial)
    return SearchResult(
        plan=search,
        guide=rounds.guide.label,
        looked=rounds.looked,
        found_after=found_after,
        unconfirmed=0 if cases.found else unconfirmed,
        cases=tuple(cases.found),
        batches=tuple(trials.batches),
    )


def _confirmed(failures: Sequence[Failure], space: Space, trials: Trials, level: float) -> list[Failure]:
    """Return the failures at whose conditions McNemar's test, on fresh seeds, shows the policy to be worse."""
    confirmed = []
    for failure in failures:
        point = {name: failure.trial.row.conditions[name] for name in space.conditions}
        (pairs,) = trials.apart([point], _CONFIRMING_SEEDS, CONFIRMING)
        improved = sum(bool(pair.row.success and pair.baseline and not pair.baseline.success) for pair in pairs)
        if p_at_most(0.0, failures_in(pairs), improved, len(pairs)) <= level:
            confirmed.append(failure)
    return confirmed


class _Cases:
    """The cases so far, no one of which has all the causes of another."""

    def __init__(self, space: Space) -> None:
        self.found: list[FoundCase] = []
        self._space = space
        # Each holds values of some causes. A failure like one of these is taken to be known.
        self._regions: list[Point] = []
        self._repeats = 0

    @property
    def are_enough(self) -> bool:
        # Where every seed fails at nominal values, no condition can be a cause.
        always_fails = any(not case.causes and case.tally.failed == case.tally.episodes for case in self.found)
        return always_fails or len(self.found) == _MOST_CASES or self._repeats == _MOST_REPEATS

    def explain(self, point: Point) -> bool:
        """Return whether a failure at this point would probably shrink to a known case."""
        return any(self._space.is_like(point, region) for region in self._regions)

    def add(self, case: FoundCase, failure: Trial) -> None:
        """Keep the case that a failure shrank to, if its causes are new."""
        if case.causes:
            self._regions.append({name: case.conditions[name] for name in case.causes})
        if any(self._covers(known, case) for known in self.found):
            self._repeats += 1
            if case.causes:
                self._regions.append({name: failure.row.conditions[name] for name in case.causes})
            return
        self.found = [known for known in self.found if not self._covers(case, known)]
        name = unused_name(case.name, [known.name for known in self.found])
        self.found.append(replace(case, name=name))

    def _covers(self, simpler: FoundCase, other: FoundCase) -> bool:
        """Return whether a case has nothing to add to a simpler one."""
        if not simpler.causes:
            return not other.causes
        return self._sides(simpler) <= self._sides(other)

    def _sides(self, case: FoundCase) -> set[tuple[str, Value]]:
        return {(name, self._space.side(case.conditions, name)) for name in case.causes}
