"""An environment whose reset or step is not Gymnasium's gets a message that names what is expected."""

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import RecordEpisodeStatistics, TimeLimit
from toys import Counter

from pytest_policyeval import GymTask, PolicyEvalError, TensorTask, evaluate

FIVE = r"five values, \(observation, reward, terminated, truncated, info\)"


class OldGym(Counter):
    def step(self, action):
        return self.observe(), 0.0, True, {}


class WithCost(Counter):
    def step(self, action):
        return self.observe(), 0.0, 1.0, False, True, {}


class NoInfo(Counter):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0]

    def observe(self):
        return np.zeros(3)


WAYS = {
    "bare": GymTask,
    "wrapped": lambda env: GymTask(lambda: RecordEpisodeStatistics(TimeLimit(env(), 5))),
    "vector": lambda env: TensorTask(lambda num_envs, seed, device: SyncVectorEnv([env] * num_envs)),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("env", "message"),
    [
        (OldGym, FIVE + ".*split done into terminated and truncated"),
        (WithCost, FIVE + ".*move the cost into info"),
        (NoInfo, r"reset\(\) must return \(observation, info\).*return observation, \{\}"),
    ],
)
def test_the_values_are_named(env, message, way):
    with pytest.raises(PolicyEvalError, match=message):
        evaluate("noop", WAYS[way](env), episodes=2, batch=2)


@pytest.mark.parametrize(
    ("result", "found"), [(None, "it returned None"), ((np.zeros(2), 0.0, False, True, None), "its info is None")]
)
def test_a_forgotten_return_or_info(result, found):
    class Env(Counter):
        def step(self, action):
            return result

    with pytest.raises(PolicyEvalError, match=f"{FIVE}, but {found}"):
        evaluate("noop", GymTask(Env), episodes=1)


def test_step_tensor_names_its_own_five():
    class Env:
        action_space = Counter.action_space

        def reset(self):
            return np.zeros((2, 2))

        def step_tensor(self, action):
            return np.zeros((2, 2)), np.ones(2), np.ones(2), np.ones(2)

    with pytest.raises(PolicyEvalError, match=r"\(observation, g, dones, timeouts, l\), but it returned 4 values"):
        evaluate("noop", TensorTask(lambda num_envs, seed, device: Env()), episodes=2, batch=2)


@pytest.mark.filterwarnings("ignore:.*changes rewards")
def test_a_wrapper_that_makes_five_of_six_is_enough():
    class CostInInfo(gymnasium.Wrapper):
        def step(self, action):
            observation, reward, cost, terminated, truncated, _ = self.env.step(action)
            return observation, reward - cost, terminated, truncated, {"cost": cost}

    assert evaluate("noop", GymTask(lambda: CostInInfo(WithCost())), episodes=1).episodes[0].total_reward == -1


def test_an_environments_own_unpacking_error_is_not_blamed_on_its_result():
    class Env(Counter):
        def step(self, action):
            _a, _b, _c, _d, _e = action

    with pytest.raises(PolicyEvalError, match="ValueError: not enough values to unpack"):
        evaluate("noop", GymTask(Env), episodes=1)
