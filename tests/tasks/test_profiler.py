"""MuJoCo's profiler is off while episodes run, and only then."""

import gymnasium
import mujoco
import numpy as np
import pytest

from pytest_policyeval import GymTask, evaluate

STEP = mujoco.mjtTimer.mjTIMER_STEP


def lean(observation):
    return 0.1 * observation[:, :6]


def timed_steps(env, info):
    return {"seconds": env.data.timer[STEP].duration}


def run(rule):
    task = GymTask("HalfCheetah-v5", max_steps=50, signals=timed_steps)
    return evaluate(lean, task, rules=rule, episodes=2, batch=2, spot_check=False, clip=False)


def test_episodes_are_not_profiled_and_equal_those_that_are():
    ended = {}

    def keep(episode):
        ended[episode.seed] = episode.final["seconds"], episode.mj_data.qpos

    run(keep)
    assert len(ended) == 2
    for seed, (seconds, qpos) in ended.items():
        env = gymnasium.make("HalfCheetah-v5")
        observation, _ = env.reset(seed=seed)
        for _ in range(50):
            observation, *_ = env.step(lean(observation[None])[0])
        assert seconds == 0 < env.unwrapped.data.timer[STEP].duration
        np.testing.assert_array_equal(qpos, env.unwrapped.data.qpos)


def test_a_timer_of_the_users_own_stays():
    ticks = iter(range(10**9))
    seconds = []
    mujoco.set_mjcb_time(lambda: next(ticks))
    try:
        run(lambda episode: seconds.append(episode.final["seconds"]))
    finally:
        mujoco.set_mjcb_time(None)
    assert min(seconds) > 0


def test_the_profiler_is_back_after_an_error():
    def breaks(observation):
        raise RuntimeError("no action")

    with pytest.raises(Exception, match="no action"):
        evaluate(breaks, "HalfCheetah-v5", episodes=1, batch=1)
    env = gymnasium.make("HalfCheetah-v5")
    env.reset(seed=0)
    env.step(np.zeros(6))
    assert env.unwrapped.data.timer[STEP].duration > 0
