"""Runs several checkpoints on the same seeds, which nothing else has had."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.base.validation import MAX_EPISODES
from pytest_policyeval.results.result import Result, pooled
from pytest_policyeval.schema.batch import BatchSpec, Seeded
from pytest_policyeval.schema.bounds import finite_or_none
from pytest_policyeval.schema.choices import Candidate
from pytest_policyeval.schema.plan import POLICY, CheckpointPlan, EvaluationPlan
from pytest_policyeval.search.simulate import Simulate

# These episodes are numbered from about here, and have the seeds of those numbers. The run that follows has lower ones.
FIRST_EPISODE = MAX_EPISODES // 2


class Entrant(NamedTuple):
    """One checkpoint in a contest."""

    reference: str
    step: int | None
    # For each evaluation, what plays in it.
    plans: Sequence[CheckpointPlan]


class Contest:
    """The episodes of a selection or a bisection. Checkpoints go by their places in `entrants`."""

    def __init__(self, plans: Sequence[EvaluationPlan], entrants: Sequence[Entrant], simulate: Simulate) -> None:
        if plans[0].episodes > FIRST_EPISODE:
            raise PolicyEvalError(
                f"a checkpoint is chosen on seeds that follow the first {FIRST_EPISODE:,}, so the run may have no more "
                "episodes than that."
            )
        self.plans = plans
        self.entrants = entrants
        self._simulate = simulate
        self._width = plans[0].batch
        self._next_number = math.ceil(FIRST_EPISODE / self._width)
        self._episodes: Counter[int] = Counter()

    @property
    def episodes(self) -> int:
        """How many have been simulated."""
        return self._episodes.total()

    def cost(self, entrants: int, seeds: int) -> int:
        """Return the episodes that `run` would simulate."""
        return entrants * seeds * len(self.plans)

    def run(self, entrants: Sequence[int], seeds: int) -> dict[int, Result]:
        """Run each of these on the same fresh seeds of every evaluation, and return each one's pooled result."""
        first = self._next_number
        self._next_number += math.ceil(seeds / self._width)
        if self._next_number * self._width > MAX_EPISODES:
            raise PolicyEvalError(
                "choosing would take over five million seeds. Ask for a smaller budget, or a larger fall."
            )
        results: dict[int, list[Result]] = {entrant: [] for entrant in entrants}
        for index, plan in enumerate(self.plans):
            # One checkpoint's batches follow each other, so that a worker loads it once.
            batches = {entrant: self._batches(index, entrant, first, seeds) for entrant in entrants}
            rows = self._simulate([batch for own in batches.values() for batch in own])
            for entrant, own in batches.items():
                results[entrant].append(Result([row for batch in own for row in rows[batch]], plan.rules))
                self._episodes[entrant] += seeds
        return {entrant: pooled(own, self.plans[0]) for entrant, own in results.items()}

    def _batches(self, evaluation: int, entrant: int, first: int, seeds: int) -> list[BatchSpec]:
        plan = replace(self.plans[evaluation], checkpoints={POLICY: self.entrants[entrant].plans[evaluation]})
        episodes = Seeded(plan.seed, first * self._width + seeds, plan.seed_offset)
        numbers = range(first, self._next_number)
        batches = [plan.batch_of(POLICY, number, episodes.batch(number, self._width), plan.fixed) for number in numbers]
        return [replace(batch, candidate=entrant) for batch in batches]

    def candidate(self, entrant: int, result: Result) -> Candidate:
        """Return what a report says of one checkpoint, whose first result this is."""
        score = low = high = None
        if result.success is not None:
            score, low, high = result.success.rate, result.success.low, result.success.high
        elif (reward := result.metrics.get("total_reward")) is not None:
            score, low, high = map(finite_or_none, (reward.mean, reward.low, reward.high))
        reference, step, _ = self.entrants[entrant]
        return Candidate(reference, step, score, low, high, self._episodes[entrant])


def successes_in(result: Result) -> int:
    """Return how many episodes succeeded. Without a success rule, none did."""
    if result.success is None:
        return 0
    return result.success.count
