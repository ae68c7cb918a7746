"""Models of safety-stable-baselines, against the actions that the library's own normaliser leads to."""

import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

from pytest_policyeval import PolicyEvalError, SB3Callback, TensorTask, evaluate, load_policy

safety_sb3 = pytest.importorskip("safety_sb3")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SETTINGS = {
    "SafetyPPO": {"n_steps": 8, "batch_size": 32, "n_epochs": 1},
    "SafetySAC": {"buffer_size": 100, "learning_starts": 56, "batch_size": 8, "gradient_steps": 1},
}


class Far(safety_sb3.TensorVecEnv):
    """Observations lie far from zero, so that normalising them changes the actions."""

    def __init__(self, num_envs, seed=0, device="cpu", limit=1):
        super().__init__(num_envs, Box(-np.inf, np.inf, (2,)), Box(-limit, limit, (1,)), device)
        self.generator = torch.Generator().manual_seed(seed)

    def reset(self):
        self.steps = 0
        return self.observe()

    def observe(self):
        return 50 + 3 * torch.randn(self.num_envs, 2, generator=self.generator)

    def step_tensor(self, actions):
        self.steps += 1
        over = torch.full((self.num_envs,), self.steps % 5 == 0)
        return self.observe(), 2 + actions[:, 0], over, over, torch.zeros(self.num_envs)


TASK = TensorTask(Far)


def trained(algorithm="SafetyPPO", env=None, callback=None):
    env = env or Far(4)
    model = getattr(safety_sb3, algorithm)("MlpPolicy", env, normalize_obs=True, seed=0, **SETTINGS[algorithm])
    return model.learn(64, callback=callback)


def assert_acts_like(reference, model):
    observation = Far(6).observe()
    observation[0] = 1000
    expected = model.predict(model.env.normalize_obs(observation).numpy(), deterministic=True)[0]
    assert not np.allclose(expected, model.predict(observation.numpy(), deterministic=True)[0], atol=1e-3)
    np.testing.assert_allclose(load_policy(reference, TASK)(observation.numpy()), expected, atol=1e-6)


def notices(policy, task):
    evaluate(policy, task, episodes=2, out="out", record=0)
    (evaluation,) = json.loads(Path("out/report.json").read_bytes())["evaluations"]
    return [notice["kind"] for notice in evaluation["notices"]]


@pytest.mark.parametrize("algorithm", SETTINGS)
def test_a_live_model_and_its_zip_act_on_normalised_observations(algorithm):
    model = trained(algorithm)
    count = model.env.count.item()
    assert_acts_like(model, model)
    assert notices(model, TASK) == []
    assert model.env.count.item() == count
    model.save("model")
    with pytest.raises(PolicyEvalError, match="there are none beside it"):
        load_policy("model.zip", TASK)
    model.env.save("tensornormalize.pt")
    assert_acts_like("model.zip", model)


def test_a_checkpoint_takes_only_the_statistics_of_its_own_step():
    model = trained()
    model.save("model_64_steps")
    model.env.save("tensornormalize.pt")
    with pytest.raises(PolicyEvalError, match=r"not clear that any of 'tensornormalize\.pt' is its own"):
        load_policy("model_64_steps.zip", TASK)
    assert_acts_like("model_64_steps.zip,normalize=tensornormalize.pt", model)
    model.env.save("tensornorm_64.pt")
    assert_acts_like("model_64_steps.zip", model)


def test_a_task_that_normalises_is_not_normalised_twice():
    def normalised(num_envs, seed, device):
        env = safety_sb3.TensorVecNormalize.load("tensornormalize.pt", Far(num_envs, seed, device))
        env.training = False
        return env

    def returns(policy, task):
        return [episode.total_reward for episode in evaluate(policy, task, episodes=4).episodes]

    model = trained()
    model.save("model")
    model.env.save("tensornormalize.pt")
    expected = returns(lambda observation: model.predict(observation, deterministic=True)[0], TensorTask(normalised))
    for policy in (model, "model.zip"):
        assert returns(policy, TASK) == returns(policy, TensorTask(normalised)) == expected
        assert notices(policy, TensorTask(normalised)) == ["task normalises"]


@pytest.mark.parametrize("env", [None, Far(4)], ids=["no environment", "a bare one"])
def test_a_model_that_was_loaded_without_its_statistics_is_refused(env):
    trained().save("model")
    with pytest.raises(PolicyEvalError, match=r"loaded from a zip.*normalize=PATH"):
        load_policy(safety_sb3.SafetyPPO.load("model", env), TASK)


@pytest.mark.parametrize("algorithm", SETTINGS)
def test_a_zip_from_a_gymnasium_environment_is_refused_without_its_statistics(algorithm):
    env = gymnasium.wrappers.TransformObservation(
        gymnasium.make("Pendulum-v1"), lambda x: x, Box(-np.inf, np.inf, (3,))
    )
    trained(algorithm, safety_sb3.SafetyPPO._wrap_env(env)).save("model")
    with pytest.raises(PolicyEvalError, match="trained with VecNormalize"):
        load_policy("model.zip", "Pendulum-v1")


def test_the_callback_saves_the_statistics_beside_its_best_model():
    model = trained(callback=SB3Callback(TASK, every=64, best_path="best", episodes=2))
    best = safety_sb3.SafetyPPO.load("best", safety_sb3.TensorVecNormalize.load("best_tensornormalize.pt", Far(4)))
    assert best.env.count == model.env.count
    assert_acts_like("best.zip", best)


def test_actions_that_training_did_not_stretch_get_a_notice():
    model = trained("SafetySAC", Far(4, limit=3))
    task = TensorTask(lambda num_envs, seed, device: Far(num_envs, seed, device, limit=3))
    assert notices(model, task) == ["other action bounds"]
