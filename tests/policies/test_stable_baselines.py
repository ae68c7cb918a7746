"""Zips that the real library saved give its own actions."""

import copy
import hashlib
import json
import shutil

import gymnasium
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize
from toys import RULE, Counter

from pytest_policyeval import Checkpoint, GymTask, PolicyEvalError, evaluate, load_policy

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
ON = {"n_steps": 32, "batch_size": 32, "n_epochs": 1}
OFF = {"learning_starts": 56, "buffer_size": 100, "batch_size": 8}
SMALL = {"policy_kwargs": {"net_arch": [16], "activation_fn": torch.nn.ELU}}


class Sees(Counter):
    observation_space = spaces.Dict(
        [
            ("state", spaces.Box(-9, 9, (2,))),
            ("image", spaces.Box(0, 255, (36, 36, 3), np.uint8)),
            ("room", spaces.Discrete(3)),
        ]
    )
    action_space = spaces.MultiDiscrete([3, 4])

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(999)))
        return self.observation_space.sample()


def trained(algorithm, env, policy="MlpPolicy", normalise=None, callback=None, **settings):
    env = make_vec_env(env, seed=0)
    env = env if normalise is None else VecNormalize(env, **normalise)
    return algorithm(policy, env, seed=0, device="cpu", **copy.deepcopy(settings)).learn(64, callback=callback)


def assert_acts_like(reference, env, model, **options):
    policy, envs = load_policy(reference, GymTask(env), **options), make_vec_env(env, 3, seed=5)
    observation, state, statistics = envs.reset(), None, model.get_vec_normalize_env()
    for _ in range(4):
        seen = statistics.normalize_obs(observation) if statistics else observation
        expected, state = model.predict(seen, state, deterministic=True)
        np.testing.assert_allclose(policy(observation), expected, atol=1e-5)
        observation = envs.step(expected)[0]


@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        (sb3.PPO, "Pendulum-v1", ON | SMALL),
        (sb3.PPO, "Pendulum-v1", ON | {"use_sde": True, "learning_rate": lambda progress: progress / 100}),
        (sb3.PPO, Sees, ON | {"policy": "MultiInputPolicy"}),
        (sb3.A2C, "CartPole-v1", {}),
        (sb3.DQN, "CartPole-v1", OFF | SMALL),
        (sb3.SAC, "Pendulum-v1", OFF | SMALL),
        (sb3.TD3, "Pendulum-v1", OFF | SMALL),
        (sb3_contrib.TQC, "Pendulum-v1", OFF | SMALL),
        (sb3_contrib.QRDQN, "CartPole-v1", OFF | SMALL),
        (sb3_contrib.CrossQ, "Pendulum-v1", OFF | SMALL),
        (sb3_contrib.ARS, "Pendulum-v1", {"n_delta": 1, "zero_policy": False}),
        (sb3_contrib.RecurrentPPO, "Pendulum-v1", ON | {"policy": "MlpLstmPolicy"}),
    ],
)
def test_a_zip_gives_the_models_own_actions_without_trust(algorithm, env, settings):
    model = trained(algorithm, env, **settings)
    model.save("model")
    assert_acts_like("model.zip", env, model)


@pytest.mark.parametrize("name", ["model_vecnormalize.pkl", "vec_normalize.pkl", "stats.pkl"])
@pytest.mark.parametrize(("algorithm", "settings"), [(sb3.PPO, ON), (sb3.SAC, OFF | SMALL)])
def test_statistics_beside_the_zip_are_found(name, algorithm, settings):
    model = trained(algorithm, "Pendulum-v1", normalise={"clip_obs": 1.5}, **settings)
    model.save("model")
    model.get_vec_normalize_env().save(name)
    assert_acts_like("model.zip", "Pendulum-v1", model)


def test_statistics_for_some_keys_of_a_dict():
    model = trained(sb3.PPO, Sees, "MultiInputPolicy", normalise={"norm_obs_keys": ["state"]}, **ON)
    model.save("model")
    model.get_vec_normalize_env().save("vecnormalize.pkl")
    assert_acts_like("model.zip", Sees, model)


def test_each_checkpoint_of_a_callback_gets_its_own_statistics(tmp_path):
    callback = CheckpointCallback(32, "run", save_vecnormalize=True)
    trained(sb3.PPO, "Pendulum-v1", normalise={}, callback=callback, **ON)
    env = VecNormalize.load("run/rl_model_vecnormalize_64_steps.pkl", make_vec_env("Pendulum-v1"))
    assert_acts_like("run:latest", "Pendulum-v1", sb3.PPO.load("run/rl_model_64_steps", env))
    (tmp_path / "run/rl_model_vecnormalize_64_steps.pkl").unlink()
    with pytest.raises(PolicyEvalError, match="trained with VecNormalize"):
        load_policy("run:latest", "Pendulum-v1")


def test_statistics_that_are_missing_or_could_be_anothers_are_refused(tmp_path):
    model = trained(sb3.PPO, "Pendulum-v1", normalise={}, **ON)
    model.save("new")
    with pytest.raises(PolicyEvalError, match="there are none beside it"):
        load_policy("new.zip", "Pendulum-v1")
    model.save("old")
    model.get_vec_normalize_env().save("vecnormalize.pkl")
    with pytest.raises(PolicyEvalError, match="not clear which"):
        load_policy("new.zip", "Pendulum-v1")
    assert_acts_like("new.zip,normalize=vecnormalize.pkl", "Pendulum-v1", model)
    (tmp_path / "vecnormalize.pkl").write_bytes((tmp_path / "vecnormalize.pkl").read_bytes()[:200])
    with pytest.raises(PolicyEvalError, match="damaged"):
        load_policy(Checkpoint("new.zip", normalize="vecnormalize.pkl"), "Pendulum-v1")


def test_another_models_statistics_are_not_applied_to_one_that_had_none():
    trained(sb3.PPO, "Pendulum-v1", normalise={}, **ON).get_vec_normalize_env().save("vecnormalize.pkl")
    model = trained(sb3.PPO, "Pendulum-v1", **ON)
    model.save("plain")
    assert_acts_like("plain.zip", "Pendulum-v1", model)


def test_a_network_of_the_users_own_needs_trust():
    class Doubles(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, 3)

        def forward(self, observation):
            return 2 * observation

    model = trained(sb3.PPO, "Pendulum-v1", policy_kwargs={"features_extractor_class": Doubles}, **ON)
    model.save("model")
    with pytest.raises(PolicyEvalError, match=r"policy_kwargs holds pickled code.*--policy-trust"):
        load_policy("model.zip", "Pendulum-v1")
    assert_acts_like("model.zip", "Pendulum-v1", model, trust=True)


def test_sampled_actions_are_the_models_own_samples():
    model = trained(sb3.PPO, "Pendulum-v1", **ON)
    model.save("model")
    observations, policy = np.ones((50, 3), np.float32), load_policy("model.zip", "Pendulum-v1", actions="sampled")
    torch.manual_seed(1)
    expected = model.predict(observations, deterministic=False)[0]
    torch.manual_seed(1)
    np.testing.assert_allclose(policy(observations), expected, atol=1e-5)
    assert expected.std() > 0.5


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ("Hopper-v5", r"of shape \(1,\), but the task's are continuous, of shape \(3,\)"),
        ("CartPole-v1", "but the task's are discrete"),
        ("MountainCarContinuous-v0", r"observations of shape \(3,\), but the task's are \(2,\)"),
    ],
)
def test_a_model_for_another_task_names_both_shapes(task, message):
    trained(sb3.PPO, "Pendulum-v1", **ON).save("model")
    with pytest.raises(PolicyEvalError, match=message):
        evaluate("model.zip", task, episodes=2)


def test_a_wrapper_in_the_zoo_config_that_the_task_lacks_is_reported(project):
    trained(sb3.PPO, "Pendulum-v1", **ON).save(project.path / "run/Pendulum-v1")
    wrappers = "- gymnasium.wrappers.ClipAction\n- gymnasium.wrappers.ClipReward: {max_reward: 1}"
    project.write("run/Pendulum-v1/config.yml", f"env_wrapper:\n{wrappers}")
    # One that changes only the rewards is not missed.
    wrapped = GymTask(lambda: gymnasium.wrappers.ClipAction(gymnasium.make("Pendulum-v1")))
    assert evaluate(f"{project.path}/run:latest", wrapped, episodes=2, out=project.results, record=0).name == "env"
    assert [notice["kind"] for notice in project.evaluation()["notices"]] == []
    project.write("test_eval.py", RULE.replace("Slider()", "'Pendulum-v1'").replace('final["v"]', "steps"))
    assert project.run("--policy=run:latest", "--episodes=2").says("NOTICE", "'ClipAction', which the task lacks")


# Mean returns of plain Stable-Baselines3 on seeds 0 to 19, for agents from DLR-RM/rl-trained-agents.
@pytest.mark.parametrize(
    ("run", "task", "expected", "without_statistics"),
    [
        ("ppo/CartPole-v1_1", "CartPole-v1", 500, None),
        ("ppo/Pendulum-v1_1", "Pendulum-v1", -167.3, None),
        ("sac/Pendulum-v1_1", "Pendulum-v1", -142.6, None),
        ("ppo/MountainCarContinuous-v0_1", "MountainCarContinuous-v0", 88.8, -26.2),
        ("ppo/Hopper-v3_1", "Hopper-v5", 2438, 64),
    ],
)
def test_published_agents_from_the_gym_era(reference_data, run, task, expected, without_statistics):
    def mean_return(options):
        return (
            evaluate(f"{reference_data}/sb3/{run}:latest{options}", task, episodes=20, batch=20)
            .metrics["total_reward"]
            .mean
        )

    # Hopper is chaotic: the last bit of a batched product moves its returns a little.
    assert mean_return("") == pytest.approx(expected, abs=25 if "Hopper" in run else 0.06)
    if without_statistics:
        assert mean_return(",normalize=none") == pytest.approx(without_statistics, abs=0.6)


@pytest.mark.parametrize("removed", ["Hopper-v3/vecnormalize.pkl", "Hopper-v3"])
def test_the_published_hopper_is_refused_without_its_statistics(reference_data, tmp_path, removed):
    ignore = shutil.ignore_patterns(removed.rpartition("/")[2])
    shutil.copytree(reference_data / "sb3/ppo/Hopper-v3_1", tmp_path / "run", ignore=ignore)
    with pytest.raises(PolicyEvalError, match="normalize=PATH"):
        load_policy("run/Hopper-v3.zip", "Hopper-v5")


def test_statistics_that_were_dropped_or_left_over_are_refused():
    model = trained(sb3.PPO, "Pendulum-v1", normalise={}, **ON)
    model.save("first")
    with pytest.raises(PolicyEvalError, match="loaded without it"):
        evaluate(sb3.PPO.load("first"), "Pendulum-v1")
    sb3.PPO.load("first", env=model.env).save("again")
    with pytest.raises(PolicyEvalError, match="was trained with VecNormalize"):
        load_policy("again.zip", "Pendulum-v1")
    model.get_vec_normalize_env().save("first_vecnormalize.pkl")
    trained(sb3.PPO, "Pendulum-v1", **ON).save("first")
    with pytest.raises(PolicyEvalError, match="from an earlier run"):
        load_policy("first.zip", "Pendulum-v1")


def test_what_predict_clips_is_reported_as_clipped():
    model = trained(sb3.PPO, "Pendulum-v1", **ON)
    assert evaluate(model, "Pendulum-v1", episodes=1).episodes[0].clipped_steps == 0
    model.policy.action_net.bias.data += 30
    assert evaluate(model, "Pendulum-v1", episodes=1).episodes[0].clipped_steps == 200


def test_sampling_leaves_the_exploration_noise_of_training_alone():
    model = trained(sb3.PPO, "Pendulum-v1", use_sde=True, **ON)
    noise = model.policy.action_dist.exploration_matrices
    evaluate(model, "Pendulum-v1", episodes=1, actions="sampled")
    assert model.policy.action_dist.exploration_matrices is noise


def test_statistics_are_hashed_into_the_report_and_no_episode_moves_them(tmp_path):
    model = trained(sb3.PPO, "Pendulum-v1", normalise={}, **ON)
    model.save("model")
    model.get_vec_normalize_env().save("vecnormalize.pkl")
    task = GymTask("Pendulum-v1", max_steps=10)
    evaluate("model.zip", task, episodes=1, batch=1, out="out", record=0)
    (evaluation,) = json.loads((tmp_path / "out" / "report.json").read_bytes())["evaluations"]
    expected = hashlib.sha256((tmp_path / "vecnormalize.pkl").read_bytes()).hexdigest()
    assert evaluation["result"]["checkpoint"]["files"] == {"vecnormalize.pkl": expected}
    policy, probe = load_policy("model.zip", task), np.array([[0.6, 0.8, 1.0]], np.float32)
    before = policy(probe)
    for _ in range(20):
        policy(probe * 50)
    assert policy(probe).tolist() == before.tolist()
