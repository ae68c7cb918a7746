"""Checkpoints that the installed rsl_rl trained and saved must act as its own inference policy does."""

import copy
from importlib.metadata import version
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch

from pytest_policyeval import GymTask, PolicyEvalError, load_policy

runners = pytest.importorskip("rsl_rl.runners")
yaml = pytest.importorskip("yaml")

VERSION = tuple(int(part) for part in version("rsl-rl-lib").split(".")[:2])
ROWS, ACTIONS = 4, 3
# Not in alphabetical order, nor in the order of the observation's keys.
GROUPS = ("policy", "command") if VERSION >= (3, 0) else ("policy",)
MEMORIES = [None, "lstm", "gru"]


def since(*release):
    return pytest.mark.skipif(release > VERSION, reason=f"needs rsl_rl {'.'.join(map(str, release))}")


@pytest.fixture(autouse=True)
def restore_torch_distributions(monkeypatch):
    """rsl_rl turns validation off for the process, and some releases overwrite the method that does so."""
    base, normal = torch.distributions.Distribution, torch.distributions.Normal
    monkeypatch.setattr(base, "_validate_args", base._validate_args)
    monkeypatch.setattr(normal, "set_default_validate_args", normal.set_default_validate_args)


def observe():
    """Far from zero mean and unit variance. In one column the deviation is as small as the normaliser's epsilon."""
    return {
        "command": torch.randn(ROWS, 2) * 4 - 7,
        "critic": torch.randn(ROWS, 6),
        "policy": torch.randn(ROWS, 5) * torch.tensor([0.01, 0.5, 1, 3, 10]) + torch.tensor([0.2, -2, 0, 5, 30]),
    }


def for_library(observation):
    if VERSION < (3, 0):
        return observation["policy"]
    from tensordict import TensorDict

    return TensorDict(observation, batch_size=[ROWS])


class TrainingEnv:
    num_envs, num_actions, max_episode_length, device = ROWS, ACTIONS, 100, "cpu"

    def __init__(self, observe):
        self.observe, self.cfg = observe, {}
        self.unwrapped = SimpleNamespace(step_dt=0.02)

    def get_observations(self):
        observation = self.observe()
        if VERSION >= (3, 0):
            return for_library(observation)
        return observation["policy"], {"observations": dict.fromkeys(["critic", "teacher"], observation["critic"])}

    def step(self, actions):
        observation, extras = self.get_observations() if VERSION < (3, 0) else (self.get_observations(), {})
        return observation, -actions.square().sum(1), torch.zeros(ROWS, dtype=torch.long), extras


class Robot(gymnasium.Env):
    observation_space = gymnasium.spaces.Dict(
        {
            name: gymnasium.spaces.Box(-np.inf, np.inf, (size,))
            for name, size in {"command": 2, "critic": 6, "policy": 5}.items()
        }
    )
    action_space = gymnasium.spaces.Box(-np.inf, np.inf, (ACTIONS,))


TASK = GymTask(Robot, max_steps=5)


def configure(*, memory=None, normalize=True, activation="elu", std="scalar", state_dependent=False, student=False):
    """Return the config of one training, as the installed release spells it."""
    role, other = "actor", "critic"
    algorithm = {"class_name": "PPO", "num_learning_epochs": 1, "num_mini_batches": 1}
    joint_class = "ActorCritic"
    if student:
        role, other = "student", "teacher"
        algorithm = {"class_name": "Distillation", "gradient_length": 4}
        joint_class = "StudentTeacher"
    config = {
        "num_steps_per_env": 8,
        "save_interval": 1,
        "logger": "tensorboard",
        "algorithm": {**algorithm, "learning_rate": 0.01},
    }
    noise = {"noise_std_type": std}
    if state_dependent:
        noise["state_dependent_std"] = True

    if VERSION < (4, 0):
        name = "policy"
        model = {"class_name": joint_class, f"{role}_hidden_dims": (16, 8), f"{other}_hidden_dims": (16, 8), **noise}
        if memory:
            model["class_name"] += "Recurrent"
        if VERSION < (3, 0):
            config["empirical_normalization"] = normalize
        else:
            model |= {f"{role}_obs_normalization": normalize, f"{other}_obs_normalization": normalize}
    else:
        name = role
        mlp = {"class_name": "MLPModel", "hidden_dims": (16, 8), "obs_normalization": normalize}
        head = {"stochastic": True, **noise}
        if VERSION >= (5, 0):
            kind = "HeteroscedasticGaussianDistribution" if state_dependent else "GaussianDistribution"
            head = {"distribution_cfg": {"class_name": kind, "std_type": std}}
        model = mlp | head
        config[other] = copy.deepcopy(model if student else mlp)
        if memory:
            model["class_name"] = "RNNModel"

    model["activation"] = activation
    if memory:
        size_key = "rnn_hidden_dim" if VERSION >= (2, 3) else "rnn_hidden_size"
        model |= {"rnn_type": memory, "rnn_num_layers": 2, size_key: 6}
    config[name] = model
    if VERSION >= (3, 0):
        config["obs_groups"] = {name: GROUPS, other: ("critic",)}
    return config


def train(run, config, *, kind="OnPolicyRunner", teacher=None, observe=observe):
    """Train briefly, and leave model_0.pt, model_1.pt and the config in `run`, as Isaac Lab and mjlab do."""
    torch.manual_seed(0)
    (run / "params").mkdir(parents=True)
    (run / "params" / "agent.yaml").write_text(yaml.dump({"class_name": kind, **config}))
    runner = getattr(runners, kind)(TrainingEnv(observe), copy.deepcopy(config), str(run), "cpu")
    if teacher is not None:
        runner.load(str(teacher))
    runner.learn(2)
    return runner


def network(runner):
    if VERSION >= (4, 0):
        return runner.alg.get_policy()
    return runner.alg.policy if VERSION >= (2, 3) else runner.alg.actor_critic


def sampler(runner):
    if VERSION >= (4, 0):
        return lambda observation: network(runner)(observation, stochastic_output=True)
    normalize = runner.obs_normalizer if VERSION < (3, 0) else lambda observation: observation
    return lambda observation: network(runner).act(normalize(observation))


def both_sides(reference, runner, *, actions="deterministic", flat=False):
    """Return our actions and the library's, over two batches of six steps."""
    ours = load_policy(reference, TASK, device="cpu", actions=actions)
    theirs = runner.get_inference_policy()
    if actions == "sampled":
        theirs = sampler(runner)
    found, expected = [], []
    for step in range(12):
        observation = observe()
        if step % 6 == 0:
            ours.reset(range(ROWS))
        with torch.inference_mode():
            if step % 6 == 0:
                network(runner).reset(torch.ones(ROWS, dtype=torch.bool))
            torch.manual_seed(step)
            expected.append(theirs(for_library(observation)).numpy())
        arrays = {name: value.numpy() for name, value in observation.items()}
        torch.manual_seed(step)
        found.append(ours(np.hstack([arrays[group] for group in GROUPS]) if flat else arrays))
    return np.array(found), np.array(expected)


def assert_same_actions(reference, runner, **options):
    found, expected = both_sides(reference, runner, **options)
    assert expected.std(axis=(0, 1)).min() > 1e-4
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5)


def assert_same_in_both_modes(run, runner):
    assert_same_actions(run / "model_1.pt", runner)
    assert_same_actions(run / "model_1.pt", runner, actions="sampled")


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("memory", MEMORIES)
def test_actor(tmp_path, memory, normalize):
    assert_same_in_both_modes(tmp_path, train(tmp_path, configure(memory=memory, normalize=normalize)))


@pytest.mark.parametrize(
    "activation",
    [
        *("selu", "relu", "lrelu", "tanh", "sigmoid"),
        *(pytest.param(name, marks=since(2, 3)) for name in ("crelu", "identity")),
        *(pytest.param(name, marks=since(3, 0)) for name in ("softplus", "gelu", "swish", "mish", "ReLU")),
    ],
)
def test_activation(tmp_path, activation):
    assert_same_actions(tmp_path / "model_1.pt", train(tmp_path, configure(activation=activation)))


@since(2, 3)
def test_logarithmic_std(tmp_path):
    assert_same_in_both_modes(tmp_path, train(tmp_path, configure(std="log")))


@since(3, 1)
@pytest.mark.parametrize("std", ["scalar", "log"])
@pytest.mark.parametrize("memory", [None, "gru"])
def test_state_dependent_std(tmp_path, memory, std):
    assert_same_in_both_modes(tmp_path, train(tmp_path, configure(memory=memory, std=std, state_dependent=True)))


@since(5, 5)
@pytest.mark.parametrize(
    "distribution",
    [
        {"class_name": "GaussianDistribution", "std_range": (0.1, 0.3)},
        {"class_name": "HeteroscedasticGaussianDistribution", "std_type": "log", "std_range": (0.1, 0.3)},
        {"class_name": "BetaDistribution"},
        {"class_name": "rsl_rl.modules.distribution:BetaDistribution", "action_range": (-2.0, 5.0)},
    ],
)
def test_distribution(tmp_path, distribution):
    config = configure()
    config["actor"]["distribution_cfg"] = distribution
    assert_same_in_both_modes(tmp_path, train(tmp_path, config))


@since(6, 1)
@pytest.mark.parametrize("settings", [{}, {"std_range": (0.1, 0.3), "action_range": ([-1, 0, -3], [2, 1, 3])}])
def test_sac(tmp_path, settings):
    config = configure()
    config["actor"]["distribution_cfg"] = {"class_name": "SquashedGaussianDistribution", **settings}
    config["critic"]["class_name"] = "QMLPModel"
    config["obs_groups"] = {name: list(groups) for name, groups in config["obs_groups"].items()}
    config["algorithm"] = {
        "class_name": "SAC",
        "num_updates": 2,
        "batch_size": 8,
        "num_warmup_transitions": 8,
        "replay_buffer_capacity": 256,
    }
    assert_same_in_both_modes(tmp_path, train(tmp_path, config, kind="OffPolicyRunner"))


@since(2, 3)
@pytest.mark.parametrize("memory", MEMORIES)
def test_distilled_student(tmp_path, memory):
    def privileged():
        return {**observe(), "policy": torch.randn(ROWS, 4 if VERSION >= (3, 0) else 6)}

    train(tmp_path / "teacher", configure(), observe=privileged)
    runner = train(
        tmp_path / "student",
        configure(memory=memory, activation="tanh", student=True),
        kind="DistillationRunner" if VERSION >= (3, 0) else "OnPolicyRunner",
        teacher=tmp_path / "teacher" / "model_1.pt",
    )
    assert_same_in_both_modes(tmp_path / "student", runner)


@since(3, 0)
def test_curiosity_network_is_not_part_of_the_policy(tmp_path):
    config = configure()
    config["obs_groups"]["rnd_state"] = ("critic",)
    sizes = {"num_outputs": 2, "predictor_hidden_dims": [4], "target_hidden_dims": [4]}
    config["algorithm"]["rnd_cfg"] = {"weight": 1.0, "learning_rate": 0.001, **sizes}
    runner = train(tmp_path, config)
    assert "rnd_state_dict" in torch.load(tmp_path / "model_1.pt")
    assert_same_actions(tmp_path / "model_1.pt", runner)


def test_latest_of_a_run_on_flat_observations(tmp_path):
    assert_same_actions(f"{tmp_path}:latest", train(tmp_path, configure()), flat=True)


@since(4, 0)
@pytest.mark.filterwarnings("ignore:The observation configuration")
def test_group_that_the_library_falls_back_on(tmp_path):
    config = configure()
    config["obs_groups"] = {"policy": GROUPS}
    assert_same_actions(tmp_path / "model_1.pt", train(tmp_path, config))


def test_clip_actions(tmp_path):
    runner = train(tmp_path, {**configure(), "clip_actions": 0.1})
    found, unclipped = both_sides(tmp_path / "model_1.pt", runner)
    assert 0 < (abs(unclipped) > 0.1).mean() < 1
    np.testing.assert_allclose(found, unclipped.clip(-0.1, 0.1), rtol=0, atol=1e-5)


@since(4, 0)
@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("memory", MEMORIES)
def test_torchscript_export(tmp_path, memory):
    runner = train(tmp_path, configure(memory=memory))
    runner.export_policy_to_jit(str(tmp_path / "exported"))
    assert_same_actions(tmp_path / "exported" / "policy.pt", runner, flat=True)


@since(3, 3)
def test_cnn_is_refused(tmp_path):
    config = configure()
    name = "actor" if VERSION >= (4, 0) else "policy"
    cnn = {"output_channels": [2], "kernel_size": 3}
    config["obs_groups"][name] = ("policy", "camera")
    config[name] |= (
        {"class_name": "CNNModel", "cnn_cfg": cnn}
        if VERSION >= (4, 0)
        else {"class_name": "ActorCriticCNN", "actor_cnn_cfg": cnn}
    )
    train(tmp_path, config, observe=lambda: {**observe(), "camera": torch.rand(ROWS, 1, 5, 5)})
    with pytest.raises(PolicyEvalError, match=r"with a CNN .*TorchScript export"):
        load_policy(tmp_path / "model_1.pt", TASK)


@since(6, 1)
@pytest.mark.parametrize(
    ("network_cfg", "cause"),
    [
        ({"class_name": "ResidualMLP", "hidden_dim": 8}, "other than a plain MLP"),
        ({"class_name": "MLP", "hidden_dims": (16, 8), "last_activation": "tanh"}, "actor.network_cfg"),
    ],
)
def test_other_network_is_refused(tmp_path, network_cfg, cause):
    config = configure()
    config["actor"]["network_cfg"] = network_cfg
    train(tmp_path, config)
    with pytest.raises(PolicyEvalError, match=cause):
        load_policy(tmp_path / "model_1.pt", TASK)
