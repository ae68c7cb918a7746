"""Files that torch and safetensors saved, and the ways in which loading one goes wrong."""

import argparse
import copy
import hashlib
import inspect
import zipfile
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from toys import RULE, Slider

from pytest_policyeval import Checkpoint, PerEpisode, PolicyEvalError, evaluate, load_policy
from pytest_policyeval.policies.formats.registry import LOADERS
from pytest_policyeval.policies.references.checkpoint import parse_checkpoint, typed_options

OBSERVATIONS = np.random.default_rng(0).normal(size=(6, 2))


def network(inputs=2, outputs=1):
    nn = torch.nn
    return nn.Sequential(nn.Linear(inputs, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Tanh(), nn.Linear(8, outputs))


def load(file):
    policy = network()
    policy.load_state_dict(file.state_dict())
    return policy


def own_actions(module):
    return copy.deepcopy(module).eval()(torch.tensor(OBSERVATIONS, dtype=torch.float32)).detach().numpy()


def assert_acts_like(reference, module, **options):
    actions = load_policy(reference, Slider(), **{"load": load, **options})(OBSERVATIONS)
    np.testing.assert_allclose(actions, own_actions(module), atol=1e-6)


@pytest.fixture
def model():
    torch.manual_seed(0)
    module = network()
    module(torch.randn(32, 2) * 3 + 1)
    return module


@pytest.mark.parametrize("prefix", ["", "_orig_mod.", "module.", "module._orig_mod.", "_orig_mod.module."])
@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file])
def test_prefixes_are_stripped_and_formats_are_told_by_content(model, prefix, save):
    save({prefix + name: value for name, value in model.state_dict().items()}, "weights.onnx")
    assert_acts_like("weights.onnx", model)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_training_checkpoint_with_numpy_scalars_needs_no_trust(model, zipped):
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(4, 2)).sum().backward()
    optimizer.step()
    extras = {"best": np.float64(0.9), "epoch": np.int64(3), "returns": np.zeros(3, np.float32), "name": "run"}
    content = {"model_state_dict": model.state_dict(), "optimizer": optimizer.state_dict(), **extras}
    torch.save(content, "run.pt", _use_new_zipfile_serialization=zipped)
    assert_acts_like("run.pt", model)


def test_raw_against_ema_of_one_file(model, project):
    average = torch.optim.swa_utils.AveragedModel(network())
    torch.save({"model": model.state_dict(), "ema": average.state_dict()}, project.path / "run.pt")
    assert_acts_like(project.path / "run.pt", model)
    assert_acts_like(f"{project.path}/run.pt,weights=ema", average.module)
    project.write("nets.py", "import torch", *map(inspect.getsource, (network, load)))
    project.write("test_eval.py", RULE)
    run = project.run("--policy=run.pt,weights=ema,load=nets:load", "--compare=run.pt,load=nets:load")
    evaluation, sha256 = project.evaluation(), hashlib.sha256((project.path / "run.pt").read_bytes()).hexdigest()
    sides = [evaluation[side]["checkpoint"] for side in ("result", "baseline")]
    assert [(side["weights"], side["sha256"]) for side in sides] == [("ema", sha256), ("raw", sha256)]
    assert (run.code, evaluation["notices"]) == (0, [])
    assert {row["checkpoint"] for row in project.rows()} == {
        "run.pt,load=nets:load",
        "run.pt,weights=ema,load=nets:load",
    }


@pytest.mark.parametrize("kind", ["state dict", "torchscript", "own load", "object"])
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_ema_never_falls_back_to_raw(model, kind):
    if kind == "torchscript":
        torch.jit.script(model).save("run.pt")
    else:
        torch.save(model.state_dict(), "run.pt")
    reference = Checkpoint(model if kind == "object" else "run.pt", weights="ema")
    with pytest.raises(PolicyEvalError, match=r"no EMA weights|options for files"):
        load_policy(reference, Slider(), load=(lambda file: model) if kind == "own load" else load)


def test_several_models_in_one_file_must_be_told_apart(model):
    torch.save({"left": network().state_dict(), "right": model.state_dict()}, "run.pt")
    with pytest.raises(PolicyEvalError, match=r"'left', 'right'.*file.state_dict\(key="):
        load_policy("run.pt", Slider(), load=load)

    def right(file):
        policy = network()
        policy.load_state_dict(file.state_dict(key="right"))
        return policy

    assert_acts_like("run.pt", model, load=right)


class LeavesAMark:
    def __reduce__(self):
        return open, ("ran", "w")


def test_pickled_code_runs_only_with_trust(model, tmp_path):
    torch.save({"model": model.state_dict(), "config": argparse.Namespace(lr=1)}, "config.pt")
    torch.save({"model": model.state_dict(), "extra": LeavesAMark()}, "code.pt")
    torch.save(model, "whole.pt")
    for name in ("config.pt", "code.pt", "whole.pt"):
        with pytest.raises(PolicyEvalError, match="--policy-trust") as refusal:
            load_policy(name, Slider(), load=load)
        assert len(str(refusal.value).splitlines()[0]) < 300
    assert not (tmp_path / "ran").exists()
    assert_acts_like("config.pt", model, trust=True)
    assert_acts_like("whole.pt", model, trust=True, load=None)


def test_a_file_saved_on_cuda_loads_on_the_cpu(model, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
        torch.save(model.state_dict(), "gpu.pt")
    assert b"cuda:0" in (tmp_path / "gpu.pt").read_bytes()
    assert_acts_like("gpu.pt", model, device="cpu")


@pytest.mark.gpu
def test_a_policy_runs_on_cuda_where_there_is_one(model):
    torch.save(model.state_dict(), "run.pt")
    loaded = []
    assert_acts_like("run.pt", model, load=lambda file: loaded.append(load(file)) or loaded[0])
    assert next(loaded[0].parameters()).is_cuda


def test_a_tensor_of_the_wrong_shape_names_both_shapes():
    torch.save(network(inputs=5).state_dict(), "run.pt")
    with pytest.raises(PolicyEvalError, match=r"(?s)\[8, 5\].*\[8, 2\]"):
        load_policy("run.pt", Slider(), load=load)


@pytest.mark.parametrize(
    ("sizes", "message"), [({"inputs": 5}, ["(64, 2)", "5x8"]), ({"outputs": 3}, ["(64, 3)", "(64, 1)"])]
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_baseline_that_does_not_fit_stops_the_run_before_any_rollout(project, sizes, message):
    torch.jit.script(network(**sizes)).save(project.path / "old.pt")
    project.write("test_eval.py", RULE)
    run = project.run("--policy=toys:solves_70", "--compare=old.pt", BATCH_LOG="batches")
    assert (run.code, (project.path / "batches").exists()) == (2, False)
    assert run.says("the baseline old.pt broke", *message)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: b"", "the file is empty"),
        (lambda content: content[: len(content) // 2], "cut off"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "git lfs pull"),
        (lambda content: b"<!DOCTYPE html><title>Sign in</title>", "neither torch.save nor safetensors"),
    ],
)
@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file])
def test_a_damaged_file_names_its_cause(model, tmp_path, damage, message, save):
    save(model.state_dict(), "run.pt")
    (tmp_path / "run.pt").write_bytes(damage((tmp_path / "run.pt").read_bytes()))
    with pytest.raises(PolicyEvalError, match=message):
        load_policy("run.pt", Slider(), load=load)


def test_one_flipped_bit_in_a_tensor_is_found(model, tmp_path):
    torch.save(model.state_dict(), "run.pt")
    content = bytearray((tmp_path / "run.pt").read_bytes())
    content[content.index(model[0].weight.detach().numpy().tobytes())] ^= 1
    (tmp_path / "run.pt").write_bytes(content)
    assert zipfile.is_zipfile("run.pt")
    with pytest.raises(PolicyEvalError, match="checksum"):
        load_policy("run.pt", Slider(), load=load)


def test_a_load_function_may_read_a_file_that_no_format_can_open(model, tmp_path):
    (tmp_path / "run.bin").write_bytes(b"PK\x03\x04 and then no archive")
    assert_acts_like("run.bin", model, load=lambda file: model)


def test_formats_of_whole_policies_are_tried_before_state_dicts():
    """Recognising a state dict reads its tensors, which fails or needs trust for an export."""
    whole = [loader.WHOLE_POLICY for loader in LOADERS]
    assert whole == sorted(whole, reverse=True)


def test_weights_without_a_load_function_show_one(model):
    torch.save(model.state_dict(), "run.pt")
    with pytest.raises(PolicyEvalError, match=r"policy.load_state_dict\(file.state_dict\(\)\)"):
        load_policy("run.pt", Slider())


def test_parameters_that_a_lax_load_left_random_are_noticed(model):
    def lax(file):
        policy = network()
        policy.load_state_dict(file.state_dict(), strict=False)
        return policy

    torch.save({name: value for name, value in model.state_dict().items() if name != "4.weight"}, "run.pt")
    with pytest.warns(UserWarning, match=r"4\.weight did not come from the file"):
        evaluate("run.pt", Slider(), load=lax, episodes=2)


def test_observation_statistics_that_load_did_not_read_are_noticed(model):
    torch.save({"model_state_dict": model.state_dict(), "obs_norm_state_dict": {"_mean": torch.ones(2)}}, "run.pt")
    with pytest.warns(UserWarning, match="observation statistics, obs_norm_state_dict"):
        evaluate("run.pt", Slider(), load=load, episodes=2)


@pytest.mark.parametrize(
    "entry",
    [np.array(["hip", "knee"]), np.str_("hip"), torch.eye(2).to_sparse(), gymnasium.spaces.Box(-1, 1, (2,))],
    ids=["array of text", "numpy string", "sparse tensor", "space"],
)
def test_an_entry_with_a_shape_but_no_plain_numbers_does_not_stop_the_load(model, entry):
    torch.save({"model": model.state_dict(), "joints": entry}, "run.pt")
    assert_acts_like("run.pt", model, trust=True)


def test_a_checkpoint_that_is_overwritten_during_the_run_is_refused(model):
    def while_training(file):
        torch.save(network().state_dict(), file.path)
        return load(file)

    torch.save(model.state_dict(), "run.pt")
    with pytest.raises(PolicyEvalError, match="changed during the run"):
        load_policy("run.pt", Slider(), load=while_training)


@pytest.mark.parametrize("wrap", ["module", "closure", "attribute", "per episode"])
def test_dropout_and_batch_norm_run_in_evaluation_mode_and_are_left_as_found(model, wrap):
    class Holder:
        def __init__(self):
            self.net = model

        def __call__(self, observation):
            return self.net(torch.as_tensor(observation, dtype=torch.float32))

    policy = {
        "module": model,
        "closure": lambda observation: model(torch.as_tensor(observation, dtype=torch.float32)),
        "attribute": Holder(),
        "per episode": PerEpisode(lambda task: lambda o: model(torch.as_tensor(o, dtype=torch.float32)[None])[0]),
    }[wrap]
    model[2].eval()
    before = copy.deepcopy(model.state_dict())
    expected = evaluate(copy.deepcopy(model).eval(), Slider(), episodes=4).metrics["total_reward"].values
    assert evaluate(policy, Slider(), episodes=4).metrics["total_reward"].values == pytest.approx(expected, abs=1e-5)
    assert [part.training for part in model] == [True, True, False, True, True]
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())


def test_actions_are_clipped_to_the_tasks_bounds_and_the_share_is_reported(project):
    project.write("loud.py", "import numpy as np\ndef policy(o): return np.where(o[:, 1:] < 0.35, 3.0, 0.0)")
    project.write(
        "test_eval.py", RULE, "@pytest.mark.success_rule\ndef test_v(episode): assert episode.final['v'] < 0.41"
    )
    run = project.run("--policy=loud:policy")
    assert (project.evaluation()["result"]["clipped"], project.evaluation()["result"]["succeeded"]) == (0.4, 100)
    assert run.says("steps clipped 40%")


class Gaussian(torch.nn.Module):
    def forward(self, observation):
        return torch.distributions.Normal(torch.full((len(observation), 1), 0.25), 2.0)


def by_keyword(observation, deterministic):
    return 0.25 + np.random.normal(0, 0 if deterministic else 2, (len(observation), 1))


@pytest.mark.parametrize("policy", [Gaussian(), by_keyword])
def test_the_action_mode_reaches_the_policy(policy):
    observations = np.zeros((4000, 2))
    assert (load_policy(policy, Slider())(observations) == 0.25).all()
    assert load_policy(policy, Slider(), actions="sampled")(observations).std() == pytest.approx(2, abs=0.15)


def test_a_policy_that_cannot_sample_is_not_reported_as_sampled(model):
    with pytest.raises(PolicyEvalError, match="no way to sample"):
        evaluate(model, Slider(), actions="sampled")


def test_another_package_adds_a_format_through_the_hook(project):
    project.write(
        "conftest.py",
        """
        import toys

        def pytest_policyeval_load(file):
            if file.path.read_bytes().startswith(b"SOLVES"):
                return toys.Solves(int(file.depends_on(file.path.with_suffix(".count")).read_text()))
        """,
    )
    project.write("new.mine", "SOLVES")
    project.write("new.count", "42")
    project.write("test_eval.py", RULE)
    assert project.run("--policy=new.mine").code == 0
    result = project.evaluation()["result"]
    assert (result["succeeded"], result["checkpoint"]["files"]) == (
        42,
        {"new.count": hashlib.sha256(b"42").hexdigest()},
    )


@pytest.mark.parametrize(
    ("names", "which", "chosen"),
    [
        (["model_50.pt", "model_900.pt", "model_1000.pt"], "latest", "model_1000.pt"),
        (["2026-03-01_10-20-59.onnx", "model_1.pt", "params/agent.yaml"], "latest", "model_1.pt"),
        (
            ["best_model.zip", "rl_model_9000_steps.zip", "rl_model_10000_steps.zip"],
            "latest",
            "rl_model_10000_steps.zip",
        ),
        (["best_model.zip", "rl_model_9000_steps.zip"], "best", "best_model.zip"),
        (["Hopper-v4.zip", "Hopper-v4/config.yml", "rl_model_9000_steps.zip"], "latest", "Hopper-v4.zip"),
        (["model_50.pt"], "best", None),
        (["ep100_reward_250.pt", "ep900_reward_120.pt"], "latest", None),
        (["a/model_50.pt", "b/model_90.pt"], "latest", None),
    ],
)
def test_run_folders(tmp_path, names, which, chosen):
    for name in names:
        (tmp_path / "run" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "run" / name).write_text(name)
    opened = []

    def choose():
        load_policy(f"run:{which}", Slider(), load=lambda file: opened.append(file.path.read_text()) or abs)

    if chosen is None:
        with pytest.raises(PolicyEvalError, match="Name the"):
            choose()
    else:
        choose()
        assert opened == [chosen]


def test_the_command_line_form(tmp_path):
    (tmp_path / "epoch=1,chunk=2").touch()
    assert parse_checkpoint("a,b.pt,weights=ema,chunk=8", tmp_path) == Checkpoint("a,b.pt", weights="ema", chunk=8)
    assert parse_checkpoint("epoch=1,chunk=2,chunk=3", tmp_path) == Checkpoint("epoch=1,chunk=2", chunk=3)
    for text, message in [
        ("a.pt,weight=ema", "unknown option 'weight'"),
        ("a.pt,weights=EMA", "raw or ema"),
        ("a.pt,chunk=0", "chunk must be"),
        ("a.pt,chunk=2,chunk=3", "twice"),
        (",weights=ema", "names no policy"),
    ]:
        with pytest.raises(PolicyEvalError, match=message):
            parse_checkpoint(text, tmp_path)


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from([",", "=", "chunk", "weights", "ema", "3", "a.pt", " ", "\0", "²", "x" * 300])).map(
        "".join
    )
)
def test_any_reference_parses_to_what_prints_the_same_or_is_refused(text):
    try:
        checkpoint = parse_checkpoint(text, Path("nowhere"))
    except PolicyEvalError:
        return
    assert parse_checkpoint(checkpoint.reference + typed_options(checkpoint), Path("nowhere")) == checkpoint


def flat(**parts):
    return {f"{top}.{name}": value for top, part in parts.items() for name, value in part.items()}


RAW, EMA, CRITIC, CRITIC_EMA = ({"weight": torch.tensor([value])} for value in (1.0, 2.0, 3.0, 4.0))
COUNTERS = {"initted": torch.tensor(True), "step": torch.tensor(5)}


@pytest.mark.parametrize(
    ("content", "key", "name", "ema"),
    [
        (flat(policy=RAW, ema_policy=EMA, critic=CRITIC, ema_critic=CRITIC_EMA), None, "policy.weight", 2),
        (flat(policy=RAW, critic=CRITIC, ema_critic=CRITIC_EMA), None, "policy.weight", None),
        ({"actor": RAW, "critic": CRITIC, "ema_critic": CRITIC_EMA}, None, "weight", None),
        ({"actor": RAW, "critic": CRITIC, "ema_critic": CRITIC_EMA, "actor_ema": EMA}, None, "weight", 2),
        ({"model": RAW, "ema": EMA}, "model", "weight", 2),
        ({"model": RAW, "modelEMA": EMA, "obs_norm": CRITIC}, None, "weight", 2),
        ({"model": RAW, "ema": {**COUNTERS, **flat(online_model=RAW, ema_model=EMA)}}, None, "weight", 2),
        ({"model": RAW, "ema": {"decay": 0.9, "shadow_params": [EMA["weight"]]}}, None, "weight", None),
    ],
)
def test_ema_is_the_policys_own_average_or_an_error(content, key, name, ema):
    torch.save(content, "run.pt")

    def value(weights):
        found = []
        load_policy(
            f"run.pt,weights={weights}", Slider(), load=lambda file: found.append(file.state_dict(key=key)) or abs
        )
        return found[0][name].item()

    assert value("raw") == 1
    if ema is None:
        with pytest.raises(PolicyEvalError, match="no EMA weights"):
            value("ema")
    else:
        assert value("ema") == ema


def test_a_random_network_inside_a_function_is_noticed(model):
    def lax(file):
        net = network()
        net.load_state_dict({f"actor.{name}": value for name, value in file.state_dict().items()}, strict=False)
        return lambda observation: net(torch.as_tensor(observation, dtype=torch.float32))

    torch.save({name: value + 1 for name, value in model.state_dict().items()}, "run.pt")
    with pytest.warns(UserWarning, match="did not come from the file"):
        evaluate("run.pt", Slider(), load=lax, episodes=2)
