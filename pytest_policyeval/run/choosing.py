"""A selection or a bisection, before the run that reports on it. pytest and `evaluate()` both come through here.

Every process that runs tests makes the same choice from the same batches, which the ledger shares among them.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.policies.references.candidates import Candidates, find_candidates
from pytest_policyeval.policies.references.resolve import AgreeOnValue, Source, locate
from pytest_policyeval.schema.choices import BISECT, AskedChoice, Bisection, Selection
from pytest_policyeval.schema.plan import POLICY, EvaluationPlan
from pytest_policyeval.search.checkpoints.bisection import bisect
from pytest_policyeval.search.checkpoints.contest import Contest, Entrant
from pytest_policyeval.search.checkpoints.selection import select
from pytest_policyeval.search.simulate import Simulate

from .planning import stored_report


class Reference(NamedTuple):
    """What a bisection compares each checkpoint with in one evaluation, as the user gave it."""

    value: object
    base: Path


class Chosen(NamedTuple):
    """The checkpoints that the run goes on with."""

    policy: Source
    # None where the run keeps its own baseline, or has none.
    baseline: Source | None
    record: Selection | Bisection


class Choosing:
    """One choice among the checkpoints of a run folder or a pattern. Making it lists and hashes them."""

    def __init__(self, asked: AskedChoice, base: Path, agree: AgreeOnValue) -> None:
        self._asked = asked
        self._agree = agree
        self._found: Candidates = find_candidates(asked.run, base, agree, need_order=asked.kind == BISECT)
        # A checkpoint's own name may hold {task}, which then stays as it is.
        self.sources = [locate(each, base, "{task}", agree) for each in self._found.checkpoints]

    def players(self, plan: EvaluationPlan, reference: Reference | None) -> list[Source]:
        """Return all that may play in an evaluation: the checkpoints, and then a bisection's own reference."""
        if reference is None or self._asked.kind != BISECT:
            return self.sources
        if stored_report(*reference, plan.task):
            raise PolicyEvalError(
                "a bisection runs its reference on fresh seeds, which a stored run lacks. Compare with a checkpoint."
            )
        return [*self.sources, locate(*reference, plan.task, self._agree)]

    def run(self, plans: Sequence[EvaluationPlan], players: Sequence[Sequence[Source]], simulate: Simulate) -> Chosen:
        """Make the choice. `players` has what `players()` gave for each of the evaluations."""
        if len(set(map(len, players))) > 1:
            raise PolicyEvalError("only some of the evaluations have a baseline. Give one to all of them, or to none.")
        # A bisection's own reference comes last, and has no training step.
        steps = [*self._found.steps, None]
        entrants = []
        for index, sources in enumerate(zip(*players, strict=True)):
            entrants.append(Entrant(sources[0].typed, steps[index], [source.plan for source in sources]))
        contest = Contest(plans, entrants, simulate)
        if self._asked.kind != BISECT:
            winner, selection = select(contest, self._asked.budget)
            return Chosen(self.sources[winner], None, selection)
        has_own_reference = len(entrants) > len(self.sources)
        pair, bisection = bisect(contest, self._asked, has_own_reference, self._found.left_out)
        baseline = None
        if pair.baseline in range(len(self.sources)):
            baseline = self.sources[pair.baseline]
        return Chosen(self.sources[pair.policy], baseline, bisection)


def choosing_plan(plan: EvaluationPlan) -> EvaluationPlan:
    """Return the plan under which an evaluation runs the checkpoints. Its name keeps its batches apart."""
    checkpoints = {POLICY: plan.checkpoints[POLICY]}
    return replace(
        plan, name=f"{plan.name} (choosing)", checkpoints=checkpoints, stored_baseline=None, early_stop=False, sweeps=()
    )
