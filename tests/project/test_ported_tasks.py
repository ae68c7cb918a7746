"""The benchmark's batched tasks do the work of the Gymnasium environments that they are timed against."""

import runpy

import gymnasium
import mujoco
import numpy as np
import pytest
from harness import ROOT

from pytest_policyeval import evaluate


def without_lag(env):
    """After a step, Gymnasium's positions and contact forces describe an earlier substep. This refreshes them."""
    core, simulate = env.unwrapped, env.unwrapped.do_simulation

    def do_simulation(*arguments):
        simulate(*arguments)
        mujoco.mj_forward(core.model, core.data)
        mujoco.mj_rnePostConstraint(core.model, core.data)

    core.do_simulation = do_simulation
    return env


@pytest.mark.parametrize(
    ("name", "change", "columns", "error"),
    [
        ("InvertedPendulum", None, 4, 1e-12),
        ("HalfCheetah", None, 17, 1e-12),
        ("Ant", None, 27, 0.02),
        ("Ant", without_lag, 105, 1e-12),
    ],
)
def test_against_gymnasium(name, change, columns, error):
    task = runpy.run_path(str(ROOT / "benchmarks/ported.py"))[name]()
    env = gymnasium.make(f"{name}-v5", max_episode_steps=100)
    env = change(env) if change else env
    task.time_limit, seen = 100 * env.unwrapped.dt, []

    def policy(observation):
        x = observation[..., : env.action_space.shape[0]]
        return 0.4 * x / (1 + abs(x))

    rows = evaluate(lambda observation: seen.append(observation) or policy(observation), task, episodes=3).episodes
    for row in rows:
        (observation, _), steps, total, done = env.reset(seed=row.seed), 0, 0.0, False
        while not done:
            assert seen[steps][row.number].shape == observation.shape
            # Gymnasium computes no contact forces at the start.
            same = columns if steps else min(columns, 27)
            np.testing.assert_array_equal(seen[steps][row.number, :same], observation[:same])
            observation, reward, terminated, truncated, _ = env.step(policy(observation))
            steps, total, done = steps + 1, total + reward, terminated or truncated
        assert (row.steps, row.total_reward) == (steps, pytest.approx(total, rel=error))
