"""A blow-up fails its own episode, and no other."""

import gymnasium
import numpy as np
import pytest
from toys import Counter, Slider, survives

from pytest_policyeval import GymTask, evaluate

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def leaves_no_log_file(tmp_path):
    yield
    assert not list(tmp_path.iterdir())


def only_episode_3_differs(healthy, sick, problem):
    assert (sick.success.count, healthy.success.count) == (5, 6)
    row = sick.episodes[3]
    assert (row.ending, row.success, row.checks) == ("simulation problem", False, {})
    assert problem in row.problem
    assert np.isfinite(row.total_reward)
    assert [r for r in sick.episodes if r.number != 3] == [r for r in healthy.episodes if r.number != 3]


def run(task, policy="noop"):
    return evaluate(policy, task, rules=[survives], episodes=6)


class BlowsUp(Slider):
    def substep(self, sim):
        if sim.step == 4:
            sim.qvel[3] = 1e12


class BadReward(Slider):
    def reward(self, sim):
        return np.where(np.arange(sim.batch) == 3, np.inf, sim.qpos[:, 0])


class BadObservation(Slider):
    first_bad_step = 10

    def observe(self, sim):
        observation = super().observe(sim)
        observation[3] = np.nan if sim.step >= self.first_bad_step else observation[3]
        return observation


class BadStart(BadObservation):
    first_bad_step = 0


@pytest.mark.parametrize(
    ("task", "problem"),
    [(BlowsUp(), "velocity"), (BadReward(), "reward"), (BadObservation(), "observation"), (BadStart(), "observation")],
)
def test_in_a_batched_task(task, problem):
    def policy(observation):
        assert np.isfinite(observation).all()
        return np.zeros((len(observation), 1))

    only_episode_3_differs(run(Slider(), policy), run(task, policy), problem)


@pytest.mark.parametrize("task", [Slider(), GymTask(Counter)])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_non_finite_action(task, value):
    def policy(observation):
        return np.where(np.arange(len(observation)) == 3, value, 0.0)[:, None]

    only_episode_3_differs(run(task), run(task, policy), "action")


class Kicks(gymnasium.Wrapper):
    def step(self, action):
        if self.np_random_seed == 3:
            self.unwrapped.data.qvel[:] = 1e12
        return super().step(action)


def test_in_a_gymnasium_mujoco_environment():
    def make():
        return gymnasium.make("InvertedPendulum-v5", max_episode_steps=5)

    only_episode_3_differs(run(GymTask(make)), run(GymTask(lambda: Kicks(make()))), "velocity")


def test_a_non_finite_reward_from_an_environment():
    class Sick(Counter):
        def outcome(self, action):
            reward, *rest = super().outcome(action)
            return (np.nan if self.episode_seed == 3 else reward), *rest

    only_episode_3_differs(run(GymTask(Counter)), run(GymTask(Sick)), "reward")


def test_a_row_past_the_last_episode_does_not_count():
    assert evaluate("noop", BlowsUp(), rules=[survives], episodes=3).success.count == 3
