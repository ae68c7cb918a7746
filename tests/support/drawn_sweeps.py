"""Sweeps whose outcomes are given as arrays, so that the real envelopes and gates can judge thousands of them."""

from functools import cache

import numpy as np

from pytest_policyeval import vary
from pytest_policyeval.gates.evaluation import Evaluation
from pytest_policyeval.gates.pool import EpisodePool
from pytest_policyeval.results.result import Result
from pytest_policyeval.results.sweeps.result import SweepResult
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.schema.plan import CheckpointPlan, EvaluationPlan


@cache
def _rows(value, episodes):
    """Return each seed's failure and success at one value."""

    def row(number, solved):
        start = f"{value} {number}"
        end = f"{start} {solved}"
        return EpisodeResult(number, number, solved, "", 1, None, 0.0, None, start, end, {}, (), (), (), 0, end=end)

    return [(row(number, False), row(number, True)) for number in range(episodes)]


class _Source:
    def __init__(self, outcomes):
        self._outcomes = outcomes

    def _rows_at(self, role, value):
        solved = self._outcomes[role][value].tolist()
        return [both[flag] for both, flag in zip(_rows(value, len(solved)), solved, strict=True)]

    def result(self, plan, role):
        return Result(self._rows_at(role, None), ())

    def sweep(self, plan, sweep):
        return SweepResult.of(plan, sweep, lambda batches: self._rows_at(batches[0].role, dict(batches[0].fixed)["u"]))

    def confirm(self, plan):
        pass

    def report_envelope(self, plan, sweep, rate):
        pass


def drawn_evaluation(values, policy, baseline=None, *, own=None, conditions=1):
    """Return an evaluation with a condition `u`, whose nominal value is 0.

    Args:
        values: The values at which `u` can be swept.
        policy: Whether each episode succeeds, of shape (values, seeds).
        baseline: The same for the baseline.
        own: The two sides' successes in the evaluation's own episodes.
        conditions: How many conditions it declares.
    """
    sides = {"policy": policy}
    if baseline is not None:
        sides["baseline"] = baseline
    outcomes = {role: dict(zip(values, np.asarray(solved, bool), strict=True)) for role, solved in sides.items()}
    if own is not None:
        outcomes["policy"][None], outcomes["baseline"][None] = own
    episodes = np.shape(policy)[1]
    declared = {name: vary.Real(-1, 1) for name in ["u", *map(str, range(1, conditions))]}
    checkpoints = {role: CheckpointPlan(role) for role in sides}
    plan = EvaluationPlan("drawn", "drawn", episodes, episodes, 0, (), checkpoints, conditions=declared)
    return Evaluation(EpisodePool("drawn", [plan], _Source(outcomes)), [])


def drawn_sweep(values, policy, baseline=None, **options):
    return drawn_evaluation(values, policy, baseline, **options).sweep("u", values)


def first(counts, episodes):
    """Return outcomes in which the first `counts[i]` seeds succeed at value `i`."""
    return np.arange(episodes) < np.array(counts)[:, None]
