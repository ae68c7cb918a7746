"""Actions beyond an environment's bounds, and observations that are infinite."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from toys import Counter, Slider

from pytest_policyeval import GymTask, TensorTask, evaluate


class Tensors:
    """The same as `Counter`, for a whole batch."""

    single_action_space = Box(-1, 1, (1,), np.float32)

    def __init__(self, width, reading=0.0):
        self.num_envs, self.reading = width, reading

    def reset(self, seed=None):
        self.t = 0
        return self.observe(), {}

    def observe(self):
        return torch.stack([torch.arange(self.num_envs), torch.full([self.num_envs], self.reading)], dim=1)

    def step(self, action):
        self.t += 1
        never = torch.zeros(self.num_envs, dtype=torch.bool)
        return self.observe(), action[:, 0], never, never | (self.t == 5), {}


class Ranging(Counter):
    def __init__(self, reading=0.0):
        self.reading = reading

    def observe(self):
        return np.array([self.episode_seed, self.reading])


def gym_task(reading=0.0):
    return GymTask(Ranging, env_kwargs={"reading": reading})


def tensor_task(reading=0.0):
    return TensorTask(lambda width, seed, device: Tensors(width, reading), max_steps=5)


def holds_pose(observation):
    return np.full((len(observation), 1), 1.25)


def rewards(task, policy=holds_pose, **keywords):
    return {row.total_reward for row in evaluate(policy, task, episodes=2, batch=2, **keywords).episodes}


@pytest.mark.parametrize("task", [gym_task, tensor_task])
def test_clip_false_passes_actions_on(task):
    assert rewards(task(), clip=False) == {5 * 1.25}
    assert rewards(task(), clip=True) == {5}


def test_clip_false_also_lifts_the_bounds_that_a_task_states():
    class Bounded(Slider):
        action_bounds = (-0.5, 0.5)

        def reward(self, sim):
            return sim.ctrl[:, 0]

    assert rewards(Bounded()) == {10 * 0.5}
    assert rewards(Bounded(), clip=False) == {10 * 1.25}


@pytest.mark.parametrize("task", [gym_task, tensor_task])
def test_an_infinite_reading_is_a_problem_that_names_its_cure(task):
    with pytest.warns(UserWarning, match="allow_infinite=True"):
        assert all(row.problem for row in evaluate("noop", task(np.inf), episodes=2, batch=2).episodes)


@pytest.mark.parametrize("task", [gym_task, tensor_task])
def test_allow_infinite_shows_the_policy_the_reading(task):
    def sees_nothing(observation):
        return np.isposinf(np.asarray(observation)[:, 1:]).astype(float)

    assert rewards(task(np.inf), sees_nothing, allow_infinite=True) == {5}


@pytest.mark.parametrize("task", [gym_task, tensor_task])
def test_nan_stays_a_problem(task):
    with pytest.warns(UserWarning, match="the observation was not finite") as caught:
        evaluation = evaluate("noop", task(np.nan), episodes=2, batch=2, allow_infinite=True)
    assert all(row.problem for row in evaluation.episodes)
    assert not any("allow_infinite" in str(each.message) for each in caught)


def test_the_marker_takes_both_and_the_cache_tells_them_apart(project):
    def run(keywords):
        project.write(
            "test_a.py",
            f"""
            import numpy as np, pytest
            from toys import Counter
            from pytest_policyeval import GymTask
            def pose(observation):
                return np.full((len(observation), 1), 1.25)
            pytestmark = pytest.mark.policyeval(task=GymTask(Counter), episodes=2, batch=2, **{keywords})
            def test_reward(evaluation):
                evaluation.require_metric("total_reward", at_least=6)
            """,
        )
        return project.run("--policy=test_a:pose", "--policy-cache=kept").code

    assert run({}) == 1
    assert run({"clip": False, "allow_infinite": True}) == 0
    tested = project.evaluation()["tested"]
    assert (tested["clip"], tested["allow_infinite"]) == (False, True)
