"""What training did around a Stable-Baselines3 model is reproduced, refused or named in a notice."""

import io
import json
import zipfile
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
import yaml
from gymnasium import spaces
from gymnasium.wrappers import FlattenObservation, FrameStackObservation, MaxAndSkipObservation, TransformObservation
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecEnvWrapper, VecFrameStack, VecNormalize
from toys import Counter

from pytest_policyeval import GymTask, PolicyEvalError, evaluate, load_policy

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*was trained (with|on)")
STEPS = 12


def pendulum():
    return gymnasium.make("Pendulum-v1", max_episode_steps=STEPS)


class Camera(Counter):
    observation_space = spaces.Dict(state=spaces.Box(-9, 9, (2,)), image=spaces.Box(0, 255, (36, 36, 1), np.uint8))

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(999)))
        return self.observation_space.sample()


def trained(env, policy="MlpPolicy"):
    model = sb3.PPO(policy, env, n_steps=32, batch_size=32, n_epochs=1, seed=0, device="cpu").learn(64)
    # A new policy's actions are nearly zero, whatever it sees.
    model.policy.action_net.weight.data *= 50
    return model


def own_returns(model):
    """Stable-Baselines3's returns on the model's own environment, for the seeds 0 to 2."""
    if (statistics := model.get_vec_normalize_env()) is not None:
        statistics.training = False
    returns = []
    for seed in range(3):
        model.env.seed(seed)
        returns.append(evaluate_policy(model, model.env, n_eval_episodes=1)[0])
    return pytest.approx(returns, abs=1e-3)


def returns(policy, env):
    return [episode.total_reward for episode in evaluate(policy, GymTask(env), episodes=3, batch=2).episodes]


def zoo_run(model, config, env_id="Pendulum-v1", arguments=None):
    """Save a model as RL Zoo does, and return its zip."""
    folder = Path("run", env_id)
    folder.mkdir(parents=True)
    model.save(f"{folder}.zip")
    (folder / "config.yml").write_text(yaml.dump({"policy": "MlpPolicy", **config}))
    if arguments is not None:
        (folder / "args.yml").write_text(yaml.dump(arguments))
    if (statistics := model.get_vec_normalize_env()) is not None:
        statistics.save(folder / "vecnormalize.pkl")
    return f"{folder}.zip"


def notices(policy, task):
    evaluate(policy, task, episodes=1, out="out", record=0)
    (evaluation,) = json.loads(Path("out/report.json").read_bytes())["evaluations"]
    return {notice["kind"]: notice["text"] for notice in evaluation["notices"]}


STACK_FIRST = {"vec_env_wrapper": [{"stable_baselines3.common.vec_env.VecFrameStack": {"n_stack": 3}}]}
RUNS = {
    "stack": ({"frame_stack": 3}, lambda env: VecFrameStack(env, 3)),
    "normalise, then stack": ({"normalize": True, "frame_stack": 3}, lambda env: VecFrameStack(VecNormalize(env), 3)),
    "stack, then normalise": ({"normalize": True, **STACK_FIRST}, lambda env: VecNormalize(VecFrameStack(env, 3))),
}
TASKS = [
    pendulum,
    lambda: FrameStackObservation(pendulum(), 3),
    lambda: FlattenObservation(FrameStackObservation(pendulum(), 3)),
    lambda: FlattenObservation(FrameStackObservation(pendulum(), 3, padding_type="zero")),
]


@pytest.mark.parametrize("run", RUNS)
def test_stacked_frames_give_the_librarys_own_returns(run):
    config, wrap = RUNS[run]
    model = trained(wrap(make_vec_env(pendulum, seed=0)))
    path, expected = zoo_run(model, config), own_returns(model)
    for task in TASKS:
        assert returns(path, task) == expected
        assert returns(model, task) == expected
    assert notices(path, GymTask(pendulum)) == notices(model, GymTask(pendulum)) == {}


def test_stacked_images_and_states():
    model = trained(VecFrameStack(make_vec_env(Camera, seed=0), 2), "MultiInputPolicy")
    model.policy.action_net.weight.data /= 20
    path, expected = zoo_run(model, {"frame_stack": 2}, "Camera"), own_returns(model)
    assert returns(path, Camera) == expected
    assert returns(model, Camera) == expected


def test_a_task_that_stacks_in_another_order_is_refused():
    def shuffled():
        env = FrameStackObservation(pendulum(), 3)
        return FlattenObservation(TransformObservation(env, lambda frames: frames[[0, 2, 1]], None))

    path = zoo_run(trained(VecFrameStack(make_vec_env(pendulum), 3)), {"frame_stack": 3})
    with pytest.raises(PolicyEvalError, match=r"not its last frames with the oldest first.*single frames"):
        returns(path, shuffled)
    with pytest.raises(PolicyEvalError, match=r"3 stacked frames, together of shape \(9,\).*are \(2, 3\)"):
        returns(path, lambda: FrameStackObservation(pendulum(), 2))


def test_the_cure_for_a_bare_zip_with_stacked_frames_works():
    model = trained(VecFrameStack(VecNormalize(make_vec_env(pendulum, seed=0)), 3))
    model.save("model")
    model.get_vec_normalize_env().save("vecnormalize.pkl")
    with pytest.raises(PolicyEvalError, match=r"write frame_stack: N in model/config\.yml"):
        returns("model.zip", pendulum)
    Path("model").mkdir()
    Path("model/config.yml").write_text("frame_stack: 3")
    assert returns("model.zip", pendulum) == own_returns(model)


def test_a_wrapper_of_the_same_name_with_other_settings_gets_a_notice():
    wrappers = [
        {"gymnasium.wrappers.MaxAndSkipObservation": {"skip": 2}},
        {"gymnasium.wrappers.TimeLimit": {"max_episode_steps": STEPS}},
    ]
    path = zoo_run(trained(make_vec_env(pendulum)), {"env_wrapper": wrappers})
    assert notices(path, GymTask(lambda: MaxAndSkipObservation(pendulum(), 2))) == {}
    found = notices(path, GymTask(lambda: MaxAndSkipObservation(pendulum(), 4), max_steps=3))
    assert "MaxAndSkipObservation's skip=2, but the task has 4" in found["other wrapper settings"]
    assert "TimeLimit's max_episode_steps=12, but the task has 3" in found["other wrapper settings"]


def test_the_wrappers_of_a_live_model_that_the_task_lacks_get_a_notice():
    class Halved(VecEnvWrapper):
        def reset(self):
            return self.venv.reset() / 2

        def step_wait(self):
            observation, *rest = self.venv.step_wait()
            return observation / 2, *rest

    def training_env():
        return gymnasium.wrappers.ClipReward(MaxAndSkipObservation(pendulum(), 2), max_reward=1)

    model = trained(Halved(make_vec_env(training_env)))
    assert "wrapper 'MaxAndSkipObservation', 'Halved', which" in notices(model, GymTask(pendulum))["missing wrapper"]
    assert "wrapper 'Halved', which the task lacks" in notices(model, GymTask(training_env))["missing wrapper"]


def test_a_model_behind_a_function_keeps_its_buffers():
    model = sb3.SAC("MlpPolicy", pendulum(), buffer_size=50, learning_starts=50, policy_kwargs={"net_arch": [8]})
    model.learn(20)
    expected = returns(model, pendulum)
    assert returns(lambda observation: model.predict(observation, deterministic=True)[0], pendulum) == expected
    assert model.replay_buffer.size() == 20


@pytest.mark.parametrize(
    ("folder", "arguments"),
    [("renamed", {"env": "HalfCheetah-v3"}), ("HalfCheetah-v3", None)],
    ids=["args.yml", "folder"],
)
def test_an_agent_for_another_environment_of_the_same_shape_gets_a_notice(folder, arguments):
    path = zoo_run(sb3.PPO("MlpPolicy", "HalfCheetah-v5"), {}, folder, arguments)
    assert notices(path, GymTask("HalfCheetah-v5", max_steps=2)) == {}
    assert notices(path, GymTask(lambda: gymnasium.make("HalfCheetah-v5"), max_steps=2)) == {}
    for task in ("Walker2d-v5", lambda: gymnasium.make("Walker2d-v5")):
        text = notices(path, GymTask(task, max_steps=2))["other environment"]
        assert "trained on HalfCheetah-v3, but the task is Walker2d-v5" in text


def rewrite(path, rename=lambda name: name, **data):
    """Edit a zip into what an older version saved. A weight that is renamed to None is left out."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    weights, stream = torch.load(io.BytesIO(members["policy.pth"])), io.BytesIO()
    torch.save({rename(name): value for name, value in weights.items() if rename(name)}, stream)
    members["policy.pth"] = stream.getvalue()
    members["data"] = json.dumps(json.loads(members["data"]) | data)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def assert_acts_as_the_library_loads_it(algorithm):
    observation = np.random.default_rng(0).normal(size=(6, 3)).astype(np.float32)
    expected = algorithm.load("old.zip").predict(observation, deterministic=True)[0]
    assert expected.std() > 0
    np.testing.assert_allclose(load_policy("old.zip", "Pendulum-v1")(observation), expected, atol=1e-6)


@pytest.mark.parametrize("with_bias", [False, True])
def test_a_linear_ars_policy_from_before_1_7(with_bias):
    settings = {"zero_policy": False, "policy_kwargs": {"with_bias": with_bias}, "seed": 0}
    sb3_contrib.ARS("LinearPolicy", "Pendulum-v1", **settings).save("old")
    rewrite("old.zip", lambda name: name.replace("action_net.0.", "action_net."))
    assert_acts_as_the_library_loads_it(sb3_contrib.ARS)


def test_layers_that_are_listed_after_the_actors_and_critics_are_ignored():
    layers = {"pi": [8], "vf": [4]}
    sb3.PPO("MlpPolicy", "Pendulum-v1", policy_kwargs={"net_arch": layers}).save("old")
    rewrite("old.zip", policy_kwargs={"net_arch": [layers, 64], "device": "cuda"})
    assert_acts_as_the_library_loads_it(sb3.PPO)


def test_shared_layers_are_refused_by_name():
    sb3.PPO("MlpPolicy", "Pendulum-v1", policy_kwargs={"net_arch": [8]}).save("old")
    rewrite("old.zip", lambda name: None if ".value_net." in name else name.replace("policy_net", "shared_net"))
    with pytest.raises(PolicyEvalError, match=r"share layers.*Export it"):
        load_policy("old.zip", "Pendulum-v1")


def test_a_zip_from_a_tensor_environment_needs_its_statistics():
    """The files are those that safety-stable-baselines writes. tests/libraries runs the library itself."""
    model = trained(make_vec_env(pendulum))
    model._tensor_path = True
    model.save("model")
    with pytest.raises(PolicyEvalError, match=r"normalize_obs=True.*none beside it.*normalize=none"):
        load_policy("model.zip", "Pendulum-v1")
    statistics = {"obs_mean": torch.tensor([1.0, 0, 0]), "obs_var": torch.tensor([4.0, 1e-4, 0])}
    torch.save(statistics | {"count": torch.tensor(9.0)}, "tensornormalize.pt")
    observation = np.array([[3, -0.5, 1e-4]], np.float32)
    expected = model.predict(np.array([[1, -10, 1]], np.float32), deterministic=True)[0]
    np.testing.assert_allclose(load_policy("model.zip", "Pendulum-v1")(observation), expected, atol=1e-5)
    unchanged = model.predict(observation, deterministic=True)[0]
    np.testing.assert_allclose(load_policy("model.zip,normalize=none", "Pendulum-v1")(observation), unchanged)
    torch.save({"mean": torch.zeros(3)}, "tensornormalize.pt")
    with pytest.raises(PolicyEvalError, match="is not what TensorVecNormalize"):
        load_policy("model.zip", "Pendulum-v1")
