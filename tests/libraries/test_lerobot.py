"""Checkpoints saved by LeRobot, against the actions of LeRobot's own evaluation loop."""

import json
import shutil
import socket

import gymnasium
import numpy as np
import pytest
import safetensors.torch
import torch
from gymnasium.spaces import Box, Dict

from pytest_policyeval import Checkpoint, GymTask, PolicyEvalError, evaluate, load_policy

pytest.importorskip("lerobot")

from lerobot.configs.policies import PreTrainedConfig
from lerobot.configs.types import FeatureType, PolicyFeature
from lerobot.policies.act.configuration_act import ACTConfig
from lerobot.policies.diffusion.configuration_diffusion import DiffusionConfig
from lerobot.policies.factory import get_policy_class, make_pre_post_processors
from lerobot.processor import PolicyProcessorPipeline
from lerobot.scripts.lerobot_eval import rollout

STATE, WORLD, CAMERA = "observation.state", "observation.environment_state", "observation.images.top"
FEATURES = {
    STATE: PolicyFeature(FeatureType.STATE, (3,)),
    WORLD: PolicyFeature(FeatureType.ENV, (4,)),
    CAMERA: PolicyFeature(FeatureType.VISUAL, (3, 32, 48)),
    "action": PolicyFeature(FeatureType.ACTION, (2,)),
}
# Not a multiple of the 3 actions in a chunk, so that a batch ends with some still queued.
STEPS = 5
SEEDS = [3, 4]


class Table(gymnasium.Env):
    """Random observations, named as in LeRobot's environments."""

    metadata = {"render_fps": 10}  # noqa: RUF012
    observation_space = Dict(
        agent_pos=Box(-9, 9, (3,), np.float64),
        environment_state=Box(-9, 9, (4,), np.float64),
        pixels=Dict(top=Box(0, 255, (32, 48, 3), np.uint8)),
    )
    action_space = Box(-100, 100, (2,), np.float32)
    task = task_description = "push the block"
    _max_episode_steps = STEPS

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def observe(self):
        return {
            "agent_pos": self.np_random.uniform(-9, 9, 3),
            "environment_state": self.np_random.uniform(-9, 9, 4),
            "pixels": {"top": self.np_random.integers(0, 256, (32, 48, 3), np.uint8)},
        }

    def step(self, action):
        self.t += 1
        return self.observe(), float(action[0]), False, self.t == STEPS, {}


def tables(count):
    return gymnasium.vector.SyncVectorEnv([Table] * count)


def features(*inputs):
    return {
        "input_features": {name: FEATURES[name] for name in inputs},
        "output_features": {"action": FEATURES["action"]},
        "device": "cpu",
        "pretrained_backbone_weights": None,
    }


def act(*inputs, **options):
    sizes = {"dim_model": 16, "n_heads": 2, "dim_feedforward": 16, "n_encoder_layers": 1, "n_vae_encoder_layers": 1}
    return ACTConfig(**features(*inputs), **sizes, **{"chunk_size": 4, "n_action_steps": 3, **options})


def diffusion(*inputs):
    sizes = {"down_dims": (8, 16), "diffusion_step_embed_dim": 8, "num_train_timesteps": 4, "crop_shape": None}
    return DiffusionConfig(**features(*inputs), **sizes, horizon=4, n_action_steps=3, n_obs_steps=2)


def statistics(without=None):
    def of(shape):
        middle, spread = torch.rand(shape) + 0.2, torch.rand(shape) + 2
        return {"mean": middle, "std": spread, "min": middle - 3 * spread, "max": middle + 2 * spread}

    return {name: of((3, 1, 1) if name == CAMERA else f.shape) for name, f in FEATURES.items() if name != without}


class Trained:
    """A policy and its processors, saved as LeRobot's trainer saves them."""

    def __init__(self, folder, config, seed=0, without=None):
        torch.manual_seed(seed)
        self.folder = folder
        self.policy = get_policy_class(config.type)(config).eval()
        self.processors = make_pre_post_processors(config, dataset_stats=statistics(without))
        for part in (self.policy, *self.processors):
            part.save_pretrained(folder)

    def actions(self, seeds=SEEDS):
        unchanged = PolicyProcessorPipeline(steps=[])
        torch.manual_seed(1)
        played = rollout(tables(len(seeds)), self.policy, unchanged, unchanged, *self.processors, seeds=seeds)
        return played["action"].numpy()


def loaded(reference, **options):
    return load_policy(reference, GymTask(Table), device="cpu", **options)


def actions(policy, change=lambda observation: observation):
    env = tables(len(SEEDS))
    observation, _ = env.reset(seed=SEEDS)
    policy.reset(SEEDS)
    torch.manual_seed(1)
    taken = []
    for _ in range(STEPS):
        taken.append(policy(change(observation)))
        observation, *_ = env.step(taken[-1])
    return np.stack(taken, axis=1)


def assert_same(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5)


def edit(path, change):
    contents = json.loads(path.read_text())
    change(contents)
    path.write_text(json.dumps(contents))


def step_named(processor, name):
    return next(step for step in processor["steps"] if step.get("registry_name") == name)


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    def refuse(*arguments, **keywords):
        pytest.fail("loading reached for the network")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "no cached weights"))


@pytest.fixture
def small(tmp_path):
    return Trained(tmp_path / "run/checkpoints/000020/pretrained_model", act(STATE, WORLD))


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return Trained(tmp_path_factory.mktemp("seeing"), act(STATE, CAMERA))


@pytest.mark.parametrize(
    "config",
    [
        pytest.param(lambda: act(STATE, CAMERA), id="act"),
        pytest.param(lambda: act(STATE, WORLD, n_action_steps=1, temporal_ensemble_coeff=0.1), id="act ensemble"),
        pytest.param(lambda: diffusion(STATE, WORLD), id="diffusion"),
        pytest.param(lambda: diffusion(STATE, CAMERA), id="diffusion with a camera"),
    ],
)
def test_every_batch_gets_lerobots_own_actions(tmp_path, config):
    trained = Trained(tmp_path / "any name", config())
    policy, expected = loaded(trained.folder), trained.actions()
    assert_same(actions(policy), expected)
    assert_same(actions(policy), expected)


def test_actions_beyond_the_declared_bounds_are_not_clipped(small):
    class Narrow(Table):
        action_space = Box(-0.01, 0.01, (2,), np.float32)

    def returns(**keywords):
        evaluation = evaluate(small.folder, GymTask(Narrow), episodes=2, batch=2, device="cpu", **keywords)
        return [row.total_reward for row in evaluation.episodes]

    expected = small.actions([0, 1])[:, :, 0].sum(axis=1)
    assert (abs(expected) > STEPS * 0.01).all()
    assert returns() == pytest.approx(expected, abs=1e-4)
    assert (np.abs(returns(clip=True)) <= STEPS * 0.0101).all()


def test_a_chunk_of_relative_actions_keeps_the_state_that_it_began_from(small):
    relative = pytest.importorskip("lerobot.processor.relative_action_processor")
    before, after = small.processors
    step = relative.RelativeActionsProcessorStep(enabled=True)
    before.steps = [*before.steps[:-1], step, before.steps[-1]]
    after.steps = [*after.steps, relative.AbsoluteActionsProcessorStep(enabled=True, relative_step=step)]
    for processor in small.processors:
        processor.save_pretrained(small.folder)
    assert_same(actions(loaded(small.folder)), small.actions())


@pytest.mark.parametrize("image", [lambda top: top, lambda top: top.transpose(0, 3, 1, 2) / 255], ids=["bytes", "0-1"])
def test_observations_may_have_the_feature_names(seeing, image):
    def renamed(seen):
        return {STATE: seen["agent_pos"], CAMERA: image(seen["pixels"]["top"]), "task": ["push"] * len(SEEDS)}

    assert_same(actions(loaded(seeing.folder), renamed), seeing.actions())


def test_a_bare_array_serves_a_policy_with_one_input(tmp_path):
    trained = Trained(tmp_path / "model", act(CAMERA))
    assert_same(actions(loaded(trained.folder), lambda seen: seen["pixels"]["top"]), trained.actions())


def test_the_renaming_from_training_applies(small):
    def rename(processor):
        step_named(processor, "rename_observations_processor")["config"]["rename_map"] = {"observation.arm": STATE}

    edit(small.folder / "policy_preprocessor.json", rename)
    ours = actions(loaded(small.folder), lambda seen: {"arm": seen["agent_pos"], WORLD: seen["environment_state"]})
    assert_same(ours, small.actions())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda seen: {"agent_pos": seen["agent_pos"]}, r"needs observation.images.top \(3, 32, 48\).*agent_pos as"),
        (lambda seen: seen["agent_pos"], r"needs observation.state \(3,\), .*one array as float64 \(3,\)"),
        (lambda seen: {**seen, "agent_pos": seen["agent_pos"][:, :1]}, r"state as \(3,\).*agent_pos as float64 \(1,\)"),
        (lambda seen: {**seen, "pixels": {"top": seen["pixels"]["top"][:, :16]}}, r"\(32, 48, 3\).*\(16, 48, 3\)"),
        (lambda seen: {**seen, "pixels": {"top": seen["pixels"]["top"].transpose(0, 3, 1, 2) * 1.0}}, "0 to 255"),
        (lambda seen: {**seen, STATE: seen["agent_pos"]}, "both stand for observation.state"),
        (lambda seen: {**seen, "task": np.zeros(2)}, "one string for each episode"),
    ],
)
def test_observations_that_do_not_fit_are_refused(seeing, change, message):
    with pytest.raises(PolicyEvalError, match=message):
        actions(loaded(seeing.folder), change)


def test_a_checkpoint_from_a_gpu_loads_offline_on_the_cpu(seeing, tmp_path):
    folder = shutil.copytree(seeing.folder, tmp_path / "model")
    backbone = "ResNet18_Weights.IMAGENET1K_V1"
    edit(folder / "config.json", lambda config: config.update(device="cuda", pretrained_backbone_weights=backbone))
    edit(
        folder / "policy_preprocessor.json", lambda p: step_named(p, "device_processor")["config"].update(device="cuda")
    )
    assert_same(actions(loaded(folder)), seeing.actions())


def test_a_step_folder_and_latest_find_the_model(small, tmp_path):
    newer = Trained(tmp_path / "run/checkpoints/000100/pretrained_model", act(STATE, WORLD), seed=1)
    assert_same(actions(loaded(small.folder.parent)), small.actions())
    assert_same(actions(loaded(f"{tmp_path}/run:latest")), newer.actions())


def test_latest_follows_the_last_link_and_names_its_step(small, tmp_path):
    Trained(tmp_path / "run/checkpoints/000100/pretrained_model", act(STATE, WORLD), seed=1)
    (tmp_path / "run/checkpoints/last").symlink_to("000020")
    policy = loaded(f"{tmp_path}/run:latest")
    assert "checkpoints/000020/pretrained_model" in policy.__name__
    assert_same(actions(policy), small.actions())
    shutil.copytree(small.folder, tmp_path / "other/checkpoints/000500/pretrained_model")
    with pytest.raises(PolicyEvalError, match="several runs"):
        loaded(f"{tmp_path}:latest")


def test_ema_weights_come_from_the_sibling_folder(small):
    with pytest.raises(PolicyEvalError, match="no EMA weights"):
        loaded(Checkpoint(small.folder, weights="ema"))
    averaged = Trained(small.folder.with_name("pretrained_model_ema"), act(STATE, WORLD), seed=1)
    for folder in (small.folder, small.folder.parent):
        assert_same(actions(loaded(Checkpoint(folder, weights="ema"))), averaged.actions())
        assert_same(actions(loaded(folder)), small.actions())
    with pytest.raises(PolicyEvalError, match="no EMA weights"):
        loaded(Checkpoint(small.folder.rename(small.folder.with_name("another")), weights="ema"))


def test_a_run_reports_lerobots_returns_and_hashes_the_ema_folder(project, small):
    averaged = Trained(small.folder.with_name("pretrained_model_ema"), act(STATE, WORLD), seed=1)
    shutil.copy(__file__, project.path / "table.py")
    project.write(
        "test_table.py",
        """
        import pytest
        from table import GymTask, Table

        pytestmark = pytest.mark.policyeval(task=GymTask(Table), episodes=4, batch=2)

        @pytest.mark.success_rule
        def test_lasts(episode):
            episode.check("lasted", episode.survived)
        """,
    )
    assert project.run(f"--policy={small.folder.parents[2]}:latest,weights=ema").code == 0
    rows = project.rows()
    expected = averaged.actions([int(row["seed"]) for row in rows])[..., 0].sum(axis=1)
    np.testing.assert_allclose([float(row["total_reward"]) for row in rows], expected, atol=1e-4)
    assert '"pretrained_model_ema"' in json.dumps(project.report())


@pytest.mark.parametrize(
    "pattern",
    [
        "config.json",
        "model.safetensors",
        "policy_p*processor.json",
        "policy_pre*.safetensors",
        "policy_post*.safetensors",
    ],
)
def test_a_missing_file_is_named(small, pattern):
    lost = next(small.folder.glob(pattern))
    lost.unlink()
    with pytest.raises(PolicyEvalError, match=f"has no {lost.name}"):
        loaded(small.folder)


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("model.safetensors", b"\x40\0\0\0\0\0\0\0{", "cut off or damaged"),
        ("config.json", b'{"type": "a', "config.json was cut off"),
        ("adapter_config.json", b"{}", "PEFT adapter"),
    ],
)
def test_unusable_files_are_refused(small, name, contents, message):
    (small.folder / name).write_bytes(contents)
    with pytest.raises(PolicyEvalError, match=message):
        loaded(small.folder)


@pytest.mark.parametrize("name", [STATE, "action"])
def test_a_feature_without_statistics_is_refused(tmp_path, name):
    trained = Trained(tmp_path / "model", act(STATE, WORLD), without=name)
    with pytest.raises(PolicyEvalError, match=f"no usable statistics for '{name}'"):
        loaded(trained.folder)


def test_processors_that_do_not_normalise_are_refused(small):
    edit(
        small.folder / "policy_postprocessor.json", lambda p: p["steps"].remove(step_named(p, "unnormalizer_processor"))
    )
    with pytest.raises(PolicyEvalError, match="no usable statistics for 'action'"):
        loaded(small.folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: weights.pop("model.action_head.bias"), "'model.action_head.bias' did not come from the file"),
        (lambda weights: weights.update(extra=torch.ones(1)), "no place for 'extra'"),
        (lambda weights: weights.update({"model.action_head.bias": torch.ones(7)}), r"action_head.bias.*\[7\].*\[2\]"),
    ],
)
def test_weights_that_do_not_all_load_are_refused(small, change, message):
    weights = safetensors.torch.load((small.folder / "model.safetensors").read_bytes())
    change(weights)
    safetensors.torch.save_file(weights, small.folder / "model.safetensors")
    with pytest.raises(PolicyEvalError, match=message):
        loaded(small.folder)


def test_a_step_from_elsewhere_is_imported_only_with_trust(small, tmp_path, monkeypatch):
    (tmp_path / "own_steps.py").write_text(
        "from pathlib import Path\n"
        "from lerobot.processor import IdentityProcessorStep\n"
        "Path(__file__).with_name('imported').touch()\n"
        "class Own(IdentityProcessorStep): pass\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    edit(small.folder / "policy_preprocessor.json", lambda p: p["steps"].append({"class": "own_steps.Own"}))
    with pytest.raises(PolicyEvalError, match=r"own_steps\.Own.*--policy-trust"):
        loaded(small.folder)
    assert not (tmp_path / "imported").exists()
    assert_same(actions(loaded(small.folder, trust=True)), small.actions())


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("policy_preprocessor.json", lambda p: p["steps"].append({"class": "lerobot.processor.pipeline.Path"})),
        ("policy_preprocessor.json", lambda p: p["steps"][0]["config"].update(trust_remote_code=True)),
        ("config.json", lambda config: config.update(type="from_a_plugin")),
    ],
)
def test_other_ways_to_name_code_need_trust(small, name, change):
    edit(small.folder / name, change)
    with pytest.raises(PolicyEvalError, match="--policy-trust"):
        loaded(small.folder)


def instructed(text):
    return lambda seen: {**seen, "task": [text] * len(SEEDS)}


def test_a_policy_that_responds_to_instructions_is_refused_without_one(small, tmp_path, monkeypatch):
    (tmp_path / "prompting.py").write_text(
        "from lerobot.processor import IdentityProcessorStep, TransitionKey\n"
        "class Prompt(IdentityProcessorStep):\n"
        "    def __call__(self, transition):\n"
        "        text = (transition[TransitionKey.COMPLEMENTARY_DATA].get('task') or ['Perform the task.'])[0]\n"
        "        transition[TransitionKey.OBSERVATION]['observation.state'] += len(text) - len('push the block')\n"
        "        return transition\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    edit(small.folder / "policy_preprocessor.json", lambda p: p["steps"].append({"class": "prompting.Prompt"}))
    assert_same(actions(loaded(small.folder, trust=True), instructed("push the block")), small.actions())
    for change in (lambda seen: seen, instructed(" ")):
        with pytest.raises(PolicyEvalError, match=r"follows an instruction, but the task gives none.*under 'task'"):
            actions(loaded(small.folder, trust=True), change)


def test_trying_instructions_does_not_change_a_policy_that_samples(tmp_path):
    trained = Trained(tmp_path / "model", diffusion(STATE, WORLD))
    step = {"class": "lerobot.processor.pipeline.IdentityProcessorStep"}
    edit(trained.folder / "policy_preprocessor.json", lambda p: p["steps"].append(step))
    assert_same(actions(loaded(trained.folder, trust=True)), trained.actions())


def test_groot_is_refused_without_an_instruction(small, monkeypatch):
    """Its weights take gigabytes, so a small network is saved under its type."""
    monkeypatch.setitem(PreTrainedConfig._choice_registry, "groot", ACTConfig)
    monkeypatch.setattr(ACTConfig, "type", "act")
    edit(small.folder / "config.json", lambda config: config.update(type="groot"))
    assert_same(actions(loaded(small.folder), instructed("push the block")), small.actions())
    with pytest.raises(PolicyEvalError, match="follows an instruction, but the task gives none"):
        actions(loaded(small.folder))


def save_tiny_vlm(folder):
    """Stand in for SmolVLM2, which SmolVLA would download: the same classes, with small sizes and five words."""
    transformers = pytest.importorskip("transformers", minversion="5")
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(["?", "push", "lift", "the", "block"])}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {name: f"<{name}>" for name in ("image_token", "fake_image_token", "global_image_token")}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="?", extra_special_tokens=special
    )
    images, videos = transformers.SmolVLMImageProcessor(), transformers.SmolVLMVideoProcessor()
    transformers.SmolVLMProcessor(images, tokenizer, videos).save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    transformers.SmolVLMConfig(
        text_config={"model_type": "llama", "vocab_size": 16, "num_key_value_heads": 2, **sizes},
        vision_config={"image_size": 32, "patch_size": 8, **sizes},
        pad_token_id=0,
    ).save_pretrained(folder)


def test_smolvla_follows_its_instruction_as_in_lerobots_own_loop(tmp_path):
    save_tiny_vlm(tmp_path / "vlm")
    from lerobot.policies.smolvla.configuration_smolvla import SmolVLAConfig

    inputs = features(STATE, CAMERA)
    del inputs["pretrained_backbone_weights"]
    sizes = {"chunk_size": 4, "n_action_steps": 3, "num_steps": 2, "num_vlm_layers": 2}
    config = SmolVLAConfig(**inputs, **sizes, vlm_model_name=str(tmp_path / "vlm"), resize_imgs_with_padding=(32, 32))
    trained = Trained(tmp_path / "model", config)
    policy, expected = loaded(trained.folder), trained.actions()
    assert_same(actions(policy, instructed("push the block")), expected)
    assert not np.allclose(actions(policy, instructed("lift the block")), expected, rtol=0, atol=1e-5)
    with pytest.raises(PolicyEvalError, match="follows an instruction, but the task gives none"):
        actions(policy)


def test_weights_in_bfloat16_give_lerobots_own_actions(tmp_path):
    if not hasattr(PreTrainedConfig, "dtype"):
        pytest.skip("this LeRobot has no setting for the type of the weights")
    trained = Trained(tmp_path / "model", act(STATE, WORLD, dtype=torch.bfloat16))
    assert_same(actions(loaded(trained.folder)), trained.actions())
