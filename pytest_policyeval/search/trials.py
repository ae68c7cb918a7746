"""Runs a search's episodes, each on a seed that none before it had."""

import math
from collections.abc import Sequence
from dataclasses import replace

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.results.searches.replay import how_to_replay
from pytest_policyeval.schema.batch import BatchSpec, Seeded
from pytest_policyeval.schema.episode_result import ADD_SUCCESS_RULE, BROKEN_ACTION, EpisodeResult
from pytest_policyeval.schema.plan import BASELINE, POLICY, EvaluationPlan
from pytest_policyeval.schema.searches import SHRINKING, SearchedBatch, Tally, Trial
from pytest_policyeval.stats.paired.mcnemar import p_at_most

from .simulate import Simulate
from .space import Point

# A search numbers its episodes from about here, and they have the seeds of those numbers. So they do not depend on
# how many episodes the evaluation has, and each can be replayed as any other.
FIRST_EPISODE = 1_000_000


class Trials:
    """The episodes of one search. With `paired`, the baseline runs each of them too."""

    def __init__(self, plan: EvaluationPlan, simulate: Simulate, *, paired: bool) -> None:
        self._plan = plan
        self._simulate = simulate
        self._paired = paired
        self._next_number = math.ceil(FIRST_EPISODE / plan.batch)
        #: All that have run, in order.
        self.batches: list[SearchedBatch] = []

    def each_once(self, points: Sequence[Point], source: str) -> list[Trial]:
        """Run one episode at each point."""
        width = self._plan.batch
        batches = []
        for start in range(0, len(points), width):
            rows = list(points[start : start + width])
            batch = self._new_batch(len(rows), {})
            rows += rows[-1:] * (width - len(rows))
            values = {name: {row: point[name] for row, point in enumerate(rows)} for name in rows[0]}
            batches.append(batch.choosing(values))
        return self._run(batches, source)

    def failures(self, points: Sequence[Point], seeds: int, source: str = SHRINKING) -> list[int]:
        """Return how often each point fails on this many seeds. Equal points share their episodes."""
        distinct = {tuple(point.values()): point for point in points}
        trials = self.each_once([point for point in distinct.values() for _ in range(seeds)], source)
        counts = {}
        for index, values in enumerate(distinct):
            counts[values] = failures_in(trials[index * seeds : (index + 1) * seeds])
        return [counts[tuple(point.values())] for point in points]

    def in_own_batches(self, points: Sequence[Point], seeds: int, source: str) -> list[list[Trial]]:
        """Run each point on this many seeds, in batches of its own. A replay or a pinned case runs them so."""
        width = self._plan.batch
        sizes = [min(width, seeds - start) for start in range(0, seeds, width)]
        trials = self._run([self._new_batch(size, point) for point in points for size in sizes], source)
        return [trials[start : start + seeds] for start in range(0, len(trials), seeds)]

    def again(self, trial: Trial, point: Point) -> Trial:
        """Run a trial's seed again, in the same row of a batch in which every row has this point."""
        row = trial.row.number % trial.batch.width
        return self._run([self._batch(trial.batch.number, row + 1, point)], SHRINKING)[row]

    def repeats(self, trial: Trial) -> bool:
        """Return whether a trial goes the same way when its batch runs once more."""
        again = self._run([replace(trial.batch, is_repeat=True)], SHRINKING)[trial.row.number % trial.batch.width]
        return (again.row.digest, again.row.success) == (trial.row.digest, trial.row.success)

    def _new_batch(self, counted: int, point: Point) -> BatchSpec:
        self._next_number += 1
        return self._batch(self._next_number - 1, counted, point)

    def _batch(self, number: int, counted: int, point: Point) -> BatchSpec:
        plan = self._plan
        episodes = Seeded(plan.seed, number * plan.batch + counted, plan.seed_offset)
        return plan.batch_of(POLICY, number, episodes.batch(number, plan.batch), {**plan.fixed, **point})

    def _run(self, batches: Sequence[BatchSpec], source: str) -> list[Trial]:
        baseline_batches = {}
        if self._paired:
            baseline_batches = {batch: self._plan.as_played_by(batch, BASELINE) for batch in batches}
        both_sides = [*batches, *baseline_batches.values()]
        rows = self._simulate(both_sides)
        self.batches += [SearchedBatch(source, batch) for batch in both_sides]
        for batch in both_sides:
            self._refuse_unjudged(batch, rows[batch])
        if not self._paired:
            return [Trial(batch, row) for batch in batches for row in rows[batch]]
        trials = []
        for batch in batches:
            for row, baseline_row in zip(rows[batch], rows[baseline_batches[batch]], strict=True):
                trials.append(Trial(batch, row, baseline_row))
        return trials

    def _refuse_unjudged(self, batch: BatchSpec, rows: Sequence[EpisodeResult]) -> None:
        plan = self._plan
        for row in rows:
            if row.success is None:
                raise PolicyEvalError(
                    f"{plan.name} has no success rule, so a search cannot tell a failure. {ADD_SUCCESS_RULE}"
                )
            # An action that is not finite is a failure of the policy.
            if row.problem and row.problem != BROKEN_ACTION:
                values = ", ".join(f"{name} = {value}" for name, value in row.conditions.items())
                message = (
                    f"the simulation of {plan.name} diverged in a search, with {values}: {row.problem}. That is a "
                    "problem of the task, and says nothing about the policy. Narrow the ranges, or make the task "
                    "stable within them, as a shorter timestep may."
                )
                if batch.role == POLICY:
                    message += f" {how_to_replay(plan, batch, row)}"
                raise PolicyEvalError(message)


def tally_of(trials: Sequence[Trial]) -> Tally:
    baseline_failed = None
    if trials[0].baseline is not None:
        baseline_failed = sum(not trial.baseline.success for trial in trials if trial.baseline)
    failed = sum(not trial.row.success for trial in trials)
    return Tally(len(trials), failed, baseline_failed, distinct=len({trial.row.digest for trial in trials}))


def failures_in(trials: Sequence[Trial]) -> int:
    return sum(trial.is_failure for trial in trials)


def is_worse(pairs: Sequence[Trial], level: float) -> bool:
    """Return whether McNemar's test finds the policy worse than the baseline in these trials."""
    improved = sum(bool(pair.row.success and pair.baseline and not pair.baseline.success) for pair in pairs)
    return p_at_most(0.0, failures_in(pairs), improved, len(pairs)) <= level
