"""Runs of checkpoints whose true success rates are known.

An episode succeeds if `sqrt(0.7) * A + sqrt(0.3) * B` is below the rate's normal quantile. Both are standard normal,
and all checkpoints share A.
"""

import numpy as np
from scipy.special import ndtri
from toys import Slider

from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.schema.plan import CheckpointPlan, EvaluationPlan
from pytest_policyeval.search.checkpoints.contest import Contest, Entrant

STEPS = np.arange(32)
# These two number their checkpoints from 1.
PLATEAU = 0.9 * (1 - np.exp(-(STEPS + 1) / 6)) + 0.03 * np.sin(1.7 * (STEPS + 1))
SLOW_RISE = 0.85 + 0.05 * (STEPS + 1) / 32
FALL = np.where(STEPS < 20, 0.9, 0.75)
# Each has its first bad checkpoint.
FALLS = {
    "90%, and 75% from 20 on": (FALL, 20),
    "the same, with a ripple of 2 points": (FALL + 0.02 * np.sin(1.7 * STEPS), 20),
    "90%, and 75% at 9 and 10 only": (np.where((STEPS == 9) | (STEPS == 10), 0.75, 0.9), 9),
    "5% rising to 90% at 10, and 75% from 20 on": (np.minimum(0.05 + 0.085 * STEPS, FALL), 20),
    "flat at 90%": (np.full(32, 0.9), None),
    "flat at 50%": (np.full(32, 0.5), None),
    "rising throughout": (np.linspace(0.05, 0.95, 32), None),
}


def outcomes(rate, key, seeds):
    """Return whether the checkpoint with this key solves each of some consecutive seeds."""
    shared = np.random.default_rng([0, seeds[0]]).normal(size=len(seeds))
    own = np.random.default_rng([1 + key, seeds[0]]).normal(size=len(seeds))
    return np.sqrt(0.7) * shared + np.sqrt(0.3) * own < ndtri(rate)


def plan_of(seed, episodes=1024):
    return EvaluationPlan("run", "run", episodes, 64, seed, ("rule",), {"policy": CheckpointPlan("0")})


def contest_of(rates, seed):
    """Return the package's contest, with draws in place of a simulator."""

    def rows_of(batch):
        solved = outcomes(rates[batch.candidate], batch.candidate, batch.seeds).tolist()
        return [
            EpisodeResult(number, seed, success, "ended", 1, None, 0.0, None, "", str(seed), {}, (), (), (), 0)
            for number, seed, success in zip(batch.numbers, batch.seeds, solved, strict=False)
        ]

    entrants = [Entrant(str(step), step, [CheckpointPlan(str(step))]) for step in range(len(rates))]
    return Contest([plan_of(seed)], entrants, lambda batches: {batch: rows_of(batch) for batch in batches})


class Reach(Slider):
    """In its one step, it succeeds if it starts below its action. So an action is a success rate."""

    time_limit = 0.1

    def reset(self, sim):
        super().reset(sim)
        self.start = sim.qpos[:, 0].copy()

    def reward(self, sim):
        return sim.ctrl[:, 0] - self.start


def reaches(episode):
    episode.check("reached", episode.total_reward > 0)
    episode.metric("spare", episode.total_reward, better="higher", bounds=(-2, 2))


class Constant:
    """A checkpoint is a file that holds its action."""

    def __init__(self, file):
        self.action = float(file.path.read_text())

    def __call__(self, observation):
        return np.full((len(observation), 1), self.action)


def write_run(folder, rates):
    """Write a checkpoint for each rate, 100 steps apart."""
    folder.mkdir(parents=True, exist_ok=True)
    for index, rate in enumerate(rates):
        (folder / f"model_{100 * index}.pt").write_text(str(rate))


MARKED = """
import pytest
from training_runs import Constant, Reach, reaches

pytestmark = pytest.mark.policyeval(task=Reach(), load=Constant, episodes=64)

@pytest.mark.success_rule
def test_reaches(episode):
    reaches(episode)
"""
