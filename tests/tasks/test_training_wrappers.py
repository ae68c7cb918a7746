"""A task that gives the policy something other than training did gets a notice."""

import re
import warnings

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers
from gymnasium.vector import SyncVectorEnv
from toys import Counter

from pytest_policyeval import GymTask, TensorTask, evaluate

LEARNS = "other observations in a second episode.*update_running_mean = False"
REWARDS = "changes rewards.*leave it out"


def noticed(task, policy="noop", **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = evaluate(policy, task, **{"episodes": 4, "batch": 2, **options})
    return [str(each.message) for each in caught if each.category is UserWarning], result


def pendulum():
    return gymnasium.make("Pendulum-v1", max_episode_steps=20)


class Centred(gymnasium.ObservationWrapper):
    """A running mean, under names of its own."""

    level = 0.0

    def observation(self, observation):
        self.level = 0.9 * self.level + 0.1 * observation
        return observation - self.level


class Filtered(Centred):
    """The same filter, but it starts anew with each episode."""

    def reset(self, **keywords):
        self.level = 0.0
        return super().reset(**keywords)


class Annealed(gymnasium.ActionWrapper):
    scale = 1.0

    def action(self, action):
        self.scale *= 0.99
        return action + self.scale * self.np_random.normal()


class Noisy(gymnasium.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.rng = np.random.default_rng(np.random.randint(2**31))

    def observation(self, observation):
        return observation + self.rng.normal() + np.random.normal() + self.np_random.normal()


class Repeats(gymnasium.Wrapper):
    def step(self, action):
        first = self.env.step(action)[1]
        observation, second, *rest = self.env.step(action)
        return observation, first + second, *rest


def frozen(env):
    env = wrappers.NormalizeObservation(env)
    env.obs_rms.mean[:], env.update_running_mean = 0.5, False
    return env


@pytest.mark.parametrize(
    ("wrap", "said"),
    [
        (wrappers.NormalizeObservation, f"NormalizeObservation .*{LEARNS}"),
        (lambda env: wrappers.FrameStackObservation(Centred(env), 2), f"Centred .*{LEARNS}"),
        (wrappers.NormalizeReward, f"NormalizeReward {REWARDS}"),
        (lambda env: wrappers.ClipReward(env, -1, 1), f"ClipReward {REWARDS}"),
        (lambda env: wrappers.TransformReward(env, lambda reward: reward / 10), f"TransformReward {REWARDS}"),
        (Annealed, "Annealed turns the same action into another.*Leave it out"),
    ],
)
def test_a_wrapper_for_training_is_named(wrap, said):
    (notice,), _ = noticed(GymTask(lambda: wrap(pendulum())))
    assert re.search(said, notice), notice


@pytest.mark.parametrize(
    "wrap",
    [
        frozen,
        Filtered,
        Noisy,
        Repeats,
        wrappers.ClipAction,
        wrappers.RecordEpisodeStatistics,
        wrappers.TimeAwareObservation,
        lambda env: wrappers.FrameStackObservation(env, 3),
        lambda env: wrappers.DelayObservation(env, 2),
        type("NormalizeObservation", (gymnasium.Wrapper,), {}),
    ],
)
def test_any_other_gets_no_notice_and_a_plain_loops_returns(wrap):
    expected = []
    for seed in range(4):
        env, total, done = wrap(pendulum()), 0.0, False
        env.reset(seed=seed)
        while not done:
            _, reward, _, done, _ = env.step(np.zeros(1, np.float32))
            total += reward
        expected.append(total)
    notices, result = noticed(GymTask(lambda: wrap(pendulum())))
    assert notices == []
    assert [row.total_reward for row in result.episodes] == pytest.approx(expected)


def test_an_environment_that_ignores_its_seed_is_not_blamed_on_its_wrapper():
    class Unseeded(Counter):
        def observe(self):
            return np.random.default_rng().random(2)

    (notice,) = noticed(GymTask(lambda: Filtered(Unseeded())))[0]
    assert "not seeded" in notice
    assert "Filtered" not in notice


def cleanrl():
    """The wrappers of CleanRL's ppo_continuous_action.py."""
    env = wrappers.NormalizeObservation(wrappers.ClipAction(wrappers.RecordEpisodeStatistics(pendulum())))
    env = wrappers.TransformObservation(env, lambda observation: np.clip(observation, -10, 10), env.observation_space)
    return wrappers.TransformReward(wrappers.NormalizeReward(env), lambda reward: np.clip(reward, -10, 10))


@pytest.mark.parametrize(
    "task", [GymTask(cleanrl), TensorTask(lambda num_envs, seed, device: SyncVectorEnv([cleanrl] * num_envs))]
)
def test_each_wrapper_in_a_stack_answers_for_itself(task):
    names = [notice.split()[2] for notice in noticed(task)[0]]
    assert names == ["TransformReward", "NormalizeReward", "NormalizeObservation"]


class VectorCentred(gymnasium.vector.VectorObservationWrapper):
    level = 0.0
    observations = Centred.observation


def as_tensors(env):
    return wrappers.vector.NumpyToTorch(env)


@pytest.mark.parametrize(("wrap", "said"), [(VectorCentred, LEARNS), (wrappers.vector.NormalizeReward, REWARDS)])
@pytest.mark.parametrize("outer", [lambda env: env, as_tensors])
def test_a_vector_wrapper(wrap, said, outer):
    if outer is as_tensors and gymnasium.__version__ == "1.0.0":
        pytest.skip("this Gymnasium's NumpyToTorch needs JAX")
    (notice,), _ = noticed(TensorTask(lambda num_envs, seed, device: outer(wrap(SyncVectorEnv([pendulum] * num_envs)))))
    assert re.search(said, notice), notice


class Fractions(Counter):
    """Declares integers, and returns halves from its second step on."""

    observation_space = spaces.Box(0, 99, (2,), np.int32)

    def observe(self):
        return np.array([self.episode_seed or 0, self.t * 1.5 if self.t > 1 else 0])


def test_floats_in_a_space_of_integers_and_the_cure_gives_stable_baselines_returns():
    from stable_baselines3 import PPO
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import DummyVecEnv

    class Cast(Fractions):
        def observe(self):
            return super().observe().astype(np.int32)

    model, env = PPO("MlpPolicy", Fractions(), seed=0, device="cpu"), DummyVecEnv([Fractions])
    env.seed(0)
    (expected,), _ = evaluate_policy(model, env, 1, return_episode_rewards=True, warn=False)

    (notice,), uncast = noticed(GymTask(Fractions), model)
    assert re.search(r"declares its observation as int32.*\.astype\(np\.int32\)", notice)
    assert uncast.episodes[0].total_reward != pytest.approx(expected, rel=1e-4)
    notices, cast = noticed(GymTask(Cast), model)
    assert (notices, cast.episodes[0].total_reward) == ([], pytest.approx(expected, rel=1e-4))


@pytest.mark.parametrize(
    ("space", "value", "said"),
    [
        (spaces.Box(0, 255, (2, 2, 3), np.uint8), np.full((2, 2, 3), 0.5), "uint8"),
        (spaces.Box(0, 255, (2,), np.uint8), np.array([3, 300]), "uint8"),
        (spaces.Discrete(5), 2.5, "int64"),
        (spaces.Discrete(5), 2.0, None),
        (spaces.Box(0, 255, (2,), np.uint8), np.array([3, 200]), None),
        (spaces.Box(0, 1, (2,), np.float32), np.array([0.1, 0.2]), None),
    ],
)
def test_a_part_of_a_dict_observation(space, value, said):
    class Env(Counter):
        observation_space = spaces.Dict({"seed": spaces.Discrete(9), "part": space})

        def observe(self):
            return {"seed": self.episode_seed, "part": value}

    notices, _ = noticed(GymTask(Env))
    assert [f"observation['part'] as {said}" in notice for notice in notices] == ([True] if said else [])


def test_floats_from_a_vector_environment():
    class Env:
        num_envs, single_action_space = 2, Counter.action_space
        single_observation_space = Fractions.observation_space

        def reset(self, seed):
            return torch.tensor([[seed, 0.5], [seed + 1, 0.5]]), {}

        def step(self, action):
            return torch.zeros(2, 2), torch.zeros(2), torch.ones(2), torch.zeros(2), {}

    (notice,), _ = noticed(TensorTask(lambda num_envs, seed, device: Env()), device="cpu")
    assert "declares its observation as int32" in notice
