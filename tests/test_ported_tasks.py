"""The benchmark's batched tasks do the work of the Gymnasium environments that they are timed against."""

import runpy

import gymnasium
import numpy as np
import pytest
from harness import ROOT

from pytest_policyeval import evaluate


@pytest.mark.parametrize(("name", "same_columns"), [("InvertedPendulum", 4), ("HalfCheetah", 17), ("Ant", 27)])
def test_against_gymnasium(name, same_columns):
    task, env = (
        runpy.run_path(str(ROOT / "benchmarks/ported.py"))[name](),
        gymnasium.make(f"{name}-v5", max_episode_steps=100),
    )
    task.time_limit, seen = 100 * env.unwrapped.dt, []

    def policy(observation):
        x = observation[..., : env.action_space.shape[0]]
        return 0.4 * x / (1 + abs(x))

    rows = evaluate(lambda observation: seen.append(observation) or policy(observation), task, episodes=3).episodes
    for row in rows:
        (observation, _), steps, total, done = env.reset(seed=row.seed), 0, 0.0, False
        while not done:
            assert seen[steps][row.number].shape == observation.shape
            np.testing.assert_array_equal(seen[steps][row.number, :same_columns], observation[:same_columns])
            observation, reward, terminated, truncated, _ = env.step(policy(observation))
            steps, total, done = steps + 1, total + reward, terminated or truncated
        assert (row.steps, row.total_reward) == (steps, pytest.approx(total, rel=0.02 if name == "Ant" else 1e-12))
