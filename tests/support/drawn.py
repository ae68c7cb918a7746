"""Evaluations and suites whose episodes are given as arrays, so that the real gates can judge thousands of them."""

from typing import NamedTuple

import numpy as np

from pytest_policyeval import GateFailed
from pytest_policyeval.gates.evaluation import Evaluation, Suite
from pytest_policyeval.gates.pool import EpisodePool
from pytest_policyeval.results.result import Result
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.schema.plan import CheckpointPlan, EvaluationPlan
from pytest_policyeval.schema.significance import shared_levels

BATCH = 64


class Judged(NamedTuple):
    passed: bool
    message: str

    @property
    def approximate(self):
        return "approximate" in self.message


class EpisodeSource:
    def __init__(self, results):
        self.results = results
        self.kept = {}

    def result(self, plan, role):
        self.kept[plan.name] = plan.episodes
        return self.results[plan.name, role]

    def batch(self, plan, number):
        return {role: self.results[plan.name, role].rows[number * BATCH :][:BATCH] for role in plan.checkpoints}

    def confirm(self, plan):
        pass

    def keep(self, plan, episodes):
        self.kept[plan.name] = max(episodes, self.kept.get(plan.name, 0))


def _row(task, number, value, start):
    """An episode succeeds, and is safe, if its value is above 0. The value is also its reward."""
    solved = value > 0
    name = f"{task} {start}"
    metrics = {"safe": float(solved), "progress": float(solved)}
    return EpisodeResult(
        number, number, solved, "", 1, None, value, None, name, f"{name} {value}", {}, (), (), (), 0, metrics, (), 1
    )


def drawn(policy, baseline=None, *, seeds="shared", early_stop=False, starts=None):
    """Return an evaluation of a value for each episode, or a suite of a row of them for each task.

    `starts` says which start each episode had, where some have the same one.
    """
    sides = {"policy": np.atleast_2d(policy).astype(float)}
    if baseline is not None:
        sides["baseline"] = np.atleast_2d(baseline).astype(float)
    tasks, episodes = sides["policy"].shape
    starts = range(episodes) if starts is None else starts
    level, suite_level = shared_levels(tasks, int(tasks > 1))
    checkpoints = {role: CheckpointPlan(role) for role in sides}
    settings = {"level": level, "suite_level": suite_level, "early_stop": early_stop, "seeding": seeds}
    plans = [
        EvaluationPlan(str(task), str(task), episodes, BATCH, 0, (), checkpoints, **settings) for task in range(tasks)
    ]
    results = {}
    for role, values in sides.items():
        for task, own in enumerate(values.tolist()):
            rows = [_row(task, number, value, starts[number]) for number, value in enumerate(own)]
            results[str(task), role] = Result(rows, ())
    kind = Suite if tasks > 1 else Evaluation
    return kind(EpisodePool("drawn", plans, EpisodeSource(results), is_suite=tasks > 1), [])


def judge(gated, gate):
    """Call `gate` with an evaluation or a suite, and return its last verdict."""
    try:
        gate(gated)
    except GateFailed as failure:
        return Judged(False, str(failure))
    return Judged(True, gated._verdicts[-1].message)


def episodes_needed(gated):
    return sum(gated._pool.source.kept.values())


def fail_if_worse(suite):
    """Gate as the flag does: each evaluation, and all of them pooled."""
    suite.require_not_worse()
    for evaluation in suite.evaluations.values():
        evaluation.require_not_worse()


def paired(rng, new, old, correlation, shape):
    """Return the successes of a policy and of its baseline, at these rates."""
    both = old * new + correlation * np.sqrt(old * (1 - old) * new * (1 - new))
    kinds = rng.choice(4, size=shape, p=[both, new - both, old - both, 1 - new - old + both])
    return (kinds == 0) | (kinds == 1), (kinds == 0) | (kinds == 2)


def alike(rng, values):
    """Let each task take the first one's value on four seeds in five. `values` ends in (tasks, seeds)."""
    values = np.asarray(values)
    return np.where(rng.random(values.shape[-2:]) < 0.8, values[..., :1, :], values)


def disasters(rng, chance, shape, usual=500, disaster=50):
    return np.where(rng.random(shape) < chance, disaster, usual)
