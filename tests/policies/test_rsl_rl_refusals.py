"""What the rsl_rl loader refuses, and that its cures work. The files are made by hand, so rsl_rl is not needed."""

import hashlib
import json
import re
import sys
from argparse import Namespace

import numpy as np
import pytest
import torch
from toys import RULE, Slider

from pytest_policyeval import Checkpoint, PolicyEvalError, load_policy

yaml = pytest.importorskip("yaml")

RELU = "actor: {activation: relu}"
STD = "distribution.std_param"
OBSERVATION = np.array([[1.0, 2.0], [-5.0, 1.0]])
# Of the network in mlp(), with relu: 1 + 3 * max(x + v, 0).
ACTIONS = [[10.0], [1.0]]


def mlp(prefix="mlp", outputs=1):
    return {
        f"{prefix}.0.weight": torch.ones(3, 2),
        f"{prefix}.0.bias": torch.zeros(3),
        f"{prefix}.2.weight": torch.ones(outputs, 3),
        f"{prefix}.2.bias": torch.ones(outputs),
    }


def actor(changes=()):
    tensors = {**mlp(), STD: torch.ones(1), **dict(changes)}
    return {name: value for name, value in tensors.items() if value is not None}


def save(run, config=RELU, **entries):
    (run / "params").mkdir(parents=True, exist_ok=True)
    if config is not None:
        (run / "params" / "agent.yaml").write_text(config)
    if "model_state_dict" not in entries:
        entries.setdefault("actor_state_dict", actor())
    torch.save({"optimizer_state_dict": {}, "iter": 7, "infos": None, **entries}, run / "model_7.pt")
    return run / "model_7.pt"


def act(path, observation=OBSERVATION, **options):
    return load_policy(path, Slider(), **options)(observation).tolist()


def refusal(path, observation=OBSERVATION, **options):
    with pytest.raises(PolicyEvalError) as caught:
        act(path, observation, **options)
    return str(caught.value)


@pytest.mark.parametrize("entries", [{}, {"model_state_dict": {**mlp("actor"), "std": torch.ones(1)}}])
@pytest.mark.parametrize("place", ["params/agent.yaml", "model_7.pt.agent.yaml"])
def test_missing_config_is_cured_by_the_lines_offered(tmp_path, entries, place):
    path = save(tmp_path, None, **entries)
    message = refusal(path)
    assert "does not store its activation" in message
    assert str(tmp_path / place) in message
    offered = "\n".join(re.findall(r"^    (.*)", message, re.MULTILINE))
    (tmp_path / place).write_text(offered.replace("NAME", "relu"))
    assert act(path) == ACTIONS


def test_config_of_the_file_comes_before_that_of_its_folder(tmp_path):
    path = save(tmp_path, "actor: {activation: tanh}")
    (tmp_path / "model_7.pt.agent.yaml").write_text(RELU)
    assert act(path) == ACTIONS


def test_link_uses_the_config_of_the_run_that_it_points_into(tmp_path):
    save(tmp_path / "other", "actor: {activation: tanh}")
    (tmp_path / "other" / "best.pt").symlink_to(save(tmp_path / "run"))
    assert act(tmp_path / "other" / "best.pt") == ACTIONS


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("", "holds no settings"),
        ("actor: [", "is not valid YAML"),
        ("actor: relu", "must be a mapping"),
        ("policy: {activation: relu}", "has no actor.activation"),
        ("actor: {activation: {}}", "has no actor.activation"),
        ("actor: {activation: sine}", "'sine', but that must be one of 'crelu', 'elu'"),
        ("actor: {activation: relu, hidden_dims: [3, 3]}", "hidden layers of [3]"),
        ("actor: {activation: relu, class_name: RNNModel}", "no recurrent layer"),
        ("actor: {activation: relu, obs_normalization: true}", "no observation statistics"),
        ("actor: {activation: relu, class_name: MoEModel}", "'MoEModel', and only rsl_rl's own"),
        ("actor: {activation: relu, class_name: 'fork.models:MLPModel'}", "only rsl_rl's own"),
        ("actor: {activation: relu, last_activation: tanh}", "actor.last_activation: 'tanh', a setting that cannot"),
        ("actor: {activation: relu, distribution_cfg: {class_name: TanhGaussian}}", "only rsl_rl's own"),
        ("actor: {activation: relu, distribution_cfg: {class_name: BetaDistribution}}", "distribution: 'std'"),
        ("actor: {activation: relu, distribution_cfg: {std_range: [2, 1]}}", "two numbers, the lower first"),
        (f"{RELU}\nclass_name: ResidualRunner", "'ResidualRunner', and only rsl_rl's own"),
        (f"{RELU}\nclip_actions: true", "a positive number or null"),
        (f"{RELU}\nclip_actions: -1", "a positive number or null"),
        (f"{RELU}\nobs_groups: {{actor: joints}}", "a list of observation names"),
    ],
)
def test_config_that_does_not_fit(tmp_path, config, cause):
    message = refusal(save(tmp_path, config))
    assert cause in message
    assert str(tmp_path / "params" / "agent.yaml") in message


def test_statistics_that_an_old_config_names_must_be_there(tmp_path):
    tensors = {**mlp("actor"), "std": torch.ones(1)}
    path = save(tmp_path, "empirical_normalization: true\npolicy: {activation: relu}", model_state_dict=tensors)
    assert "empirical_normalization: True, but the checkpoint has no observation statistics" in refusal(path)


def test_fields_that_trainers_leave_unset_are_not_settings(tmp_path):
    config = """
        clip_actions: {}
        obs_groups: {}
        empirical_normalization: true
        policy: {activation: relu, actor_obs_normalization: {}, cnn_cfg: null, actor_hidden_dims: !!python/tuple [3]}
    """
    assert act(save(tmp_path, config, model_state_dict={**mlp("actor"), "std": torch.ones(1)})) == ACTIONS


def test_python_tags_are_never_run(tmp_path):
    tag = f"made: !!python/object/apply:os.mkdir [{json.dumps(str(tmp_path / 'made'))}]"
    assert act(save(tmp_path, f"{RELU}\n{tag}\nfunction: !!python/name:absent.module.function ''")) == ACTIONS
    assert not (tmp_path / "made").exists()
    with pytest.raises(yaml.YAMLError):
        yaml.safe_load(tag)


def test_missing_pyyaml_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "yaml", None)
    assert "[rsl-rl] extra" in refusal(save(tmp_path))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"cnns.camera.0.weight": torch.ones(1, 1, 3, 3)}, "a CNN ('cnns.camera.0.weight')"),
        ({"mlp.1.weight": torch.ones(3)}, "'mlp.1.weight'"),
        ({"mlp.4.weight": torch.ones(1)}, "'mlp.4.weight'"),
        ({"obs_normalizer.clip": torch.ones(1)}, "'obs_normalizer.clip'"),
        ({"mlp.2.bias": None}, "lacks 'mlp.2.bias'"),
        ({"obs_normalizer._mean": torch.ones(1, 2)}, "lacks 'obs_normalizer._std'"),
        ({"mlp.2.weight": torch.ones(1, 4)}, "has shape (1, 4), but the other tensors call for (1, 3)"),
        (dict.fromkeys(["obs_normalizer._mean", "obs_normalizer._std"], torch.ones(1, 1)), "(1, 1), but the other"),
        ({STD: torch.ones(2)}, "has shape (2,), but its actions have (1,)"),
        (dict.fromkeys(mlp()), "holds no mlp.0.weight"),
    ],
)
def test_tensors_that_cannot_be_rebuilt(tmp_path, changes, cause):
    message = refusal(save(tmp_path, actor_state_dict=actor(changes)))
    assert cause in message
    assert "load function" in message


def test_another_network_in_the_file(tmp_path):
    assert "'estimator_state_dict'" in refusal(save(tmp_path, estimator_state_dict=mlp()))


def test_pickled_object_needs_trust(tmp_path):
    path = save(tmp_path, infos=Namespace(seed=1))
    assert "--policy-trust" in refusal(path)
    assert act(path, trust=True) == ACTIONS


def test_compiled_and_distributed_prefixes(tmp_path):
    tensors = {f"module._orig_mod.{name}": value for name, value in actor().items()}
    assert act(save(tmp_path, actor_state_dict=tensors)) == ACTIONS


def test_distribution_that_saves_no_tensor_is_not_guessed(tmp_path):
    assert "actor.distribution_cfg" in refusal(save(tmp_path, actor_state_dict=mlp(outputs=2)))


def test_odd_outputs_for_a_state_dependent_std(tmp_path):
    path = save(tmp_path, "actor: {activation: relu, state_dependent_std: true}", actor_state_dict=mlp())
    assert "two outputs for each action, but the checkpoint's has 1" in refusal(path)


def test_actor_without_noise_cannot_sample(tmp_path):
    path = save(tmp_path, "actor: {activation: relu, distribution_cfg: null}", actor_state_dict=mlp())
    assert act(path) == ACTIONS
    assert "no action noise" in refusal(path, actions="sampled")


@pytest.mark.parametrize(
    ("observation", "cause"),
    [
        (np.zeros((2, 5)), "shape (2,), but the task gives (5,)"),
        (np.zeros((2, 2, 2)), "shape (2,), but the task gives (2, 2)"),
        ({"policy": np.zeros((2, 3))}, "shape (2,), but the task gives {'policy': (3,)}"),
        ({"policy": {"joints": np.zeros((2, 2))}}, "the task gives {'policy': {'joints': (2,)}}"),
        ({"joints": np.zeros((2, 2))}, "groups 'actor', but the task gives 'joints'"),
    ],
)
def test_observation_that_does_not_fit(tmp_path, observation, cause):
    assert cause in refusal(save(tmp_path), observation)


def test_missing_observation_group(tmp_path):
    path = save(tmp_path, f"{RELU}\nobs_groups: {{actor: [joints, command]}}")
    assert "groups 'joints', 'command', but the task gives 'policy'" in refusal(path, {"policy": OBSERVATION})


@pytest.mark.parametrize(("option", "cause"), [({"weights": "ema"}, "no EMA"), ({"normalize": "none"}, "not apply")])
def test_option_that_does_not_apply(tmp_path, option, cause):
    assert cause in refusal(Checkpoint(save(tmp_path), **option))


def test_load_function_comes_first(tmp_path):
    def load(file):
        return lambda observation: observation[:, :1] * len(file.state_dict())

    assert act(save(tmp_path, None, critic_state_dict=mlp()), load=load) == [[5.0], [-25.0]]


def test_run_reports_the_config_and_exits_2_without_it(project):
    project.write("test_slider.py", RULE)
    save(project.path / "run")
    assert project.run("--policy=run:latest", "--episodes=4").code == 0
    assert project.evaluation()["result"]["succeeded"] == 4
    assert hashlib.sha256(RELU.encode()).hexdigest() in json.dumps(project.report())

    (project.path / "run" / "params" / "agent.yaml").unlink()
    outcome = project.run("--policy=run:latest", "--episodes=4")
    assert outcome.code == 2
    assert outcome.says("does not store its activation")
    assert not project.has_report()
