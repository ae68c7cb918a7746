"""TorchScript, .pt2 and ONNX files act as the module that was exported."""

import copy
import warnings

import numpy as np
import pytest
import torch
from toys import Counter, Slider

from pytest_policyeval import GymTask, PolicyEvalError, evaluate, load_policy

pytestmark = pytest.mark.filterwarnings("ignore")
STEPS = np.random.default_rng(0).normal(size=(4, 5, 2)).astype(np.float32)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def mlp(inputs=2):
    return torch.nn.Sequential(torch.nn.Linear(inputs, 300), torch.nn.ELU(), torch.nn.Linear(300, 1)).eval()


class Recurrent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = torch.nn.LSTM(2, 6, num_layers=2), torch.nn.Linear(6, 1)

    def forward(self, obs, h, c):
        out, (h, c) = self.lstm(obs[None], (h, c))
        return self.head(out[0]), h, c

    def expected(self):
        return self.head(self.lstm(torch.tensor(STEPS))[0]).detach().numpy()


class KeepsState(torch.nn.Module):
    """Batch-1 state in buffers, as Isaac Lab exports it."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner
        self.register_buffer("h", torch.zeros(2, 1, 6))
        self.register_buffer("c", torch.zeros(2, 1, 6))

    def forward(self, obs):
        action, h, c = self.inner(obs, self.h, self.c)
        self.h[:], self.c[:] = h, c
        return action

    @torch.jit.export
    def reset_memory(self):
        self.h[:] = 0.0
        self.c[:] = 0.0


class KeepsStateInAttributes(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.h, self.c = inner, torch.zeros(2, 1, 6), torch.zeros(2, 1, 6)

    def forward(self, obs):
        action, self.h, self.c = self.inner(obs, self.h, self.c)
        return action


class Flattens(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, obs):
        return self.inner(obs.view(1, 2))


def assert_acts(path, expected, **options):
    policy = load_policy(path, Slider(), **options)
    for _ in range(2):
        policy.reset(range(5))
        np.testing.assert_allclose([policy(step) for step in STEPS], expected, atol=1e-5)


@pytest.mark.parametrize("export", [torch.jit.script, lambda m: torch.jit.trace(Flattens(m), torch.zeros(1, 2))])
def test_torchscript(export):
    module = mlp()
    export(module).save("policy.zip")
    assert_acts("policy.zip", module(torch.tensor(STEPS)).detach())


@pytest.mark.parametrize("wrapper", [KeepsState, KeepsStateInAttributes])
def test_torchscript_with_hidden_state(wrapper):
    module = Recurrent()
    scripted = torch.jit.script(wrapper(copy.deepcopy(module)))
    if wrapper is KeepsState:
        with torch.no_grad():
            scripted(torch.ones(1, 2))
    scripted.save("policy.pt")
    assert_acts("policy.pt", module.expected())


def test_a_markers_load_function_leaves_an_export_to_its_own_loader():
    module = mlp()
    torch.jit.script(module).save("policy.pt")
    assert_acts(
        "policy.pt", module(torch.tensor(STEPS)).detach(), load=lambda file: mlp().load_state_dict(file.state_dict())
    )


@pytest.mark.parametrize("width", [1, 5, None])
def test_torch_export(width):
    module = mlp()
    dynamic = None if width else ({0: torch.export.Dim("batch")},)
    torch.export.save(torch.export.export(module, (torch.zeros(width or 3, 2),), dynamic_shapes=dynamic), "policy.pt2")
    with pytest.raises(PolicyEvalError, match="--policy-trust"):
        load_policy("policy.pt2", Slider())
    assert_acts("policy.pt2", module(torch.tensor(STEPS)).detach(), trust=True)


@pytest.mark.parametrize("width", [1, 2, None])
def test_onnx(width):
    module = mlp()
    axes = None if width else {"obs": {0: "batch"}}
    names = {"input_names": ["obs"], "output_names": ["actions"]}
    torch.onnx.export(module, (torch.zeros(width or 1, 2),), "policy.pt", dynamic_axes=axes, dynamo=False, **names)
    assert_acts("policy.pt", module(torch.tensor(STEPS)).detach())


def test_recurrent_onnx_fixed_at_batch_1():
    module, state = Recurrent(), torch.zeros(2, 1, 6)
    names = {"input_names": ["obs", "h_in", "c_in"], "output_names": ["actions", "h_out", "c_out"]}
    torch.onnx.export(module, (torch.zeros(1, 2), state, state.clone()), "policy.onnx", dynamo=False, **names)
    assert_acts("policy.onnx", module.expected())


def test_onnx_weights_in_a_file_of_their_own_are_hashed(tmp_path):
    module = mlp()
    torch.onnx.export(module, (torch.zeros(1, 2),), "policy.onnx", dynamo=True, external_data=True)
    assert_acts("policy.onnx", module(torch.tensor(STEPS)).detach())
    evaluate("policy.onnx", Slider(), episodes=2, out="results", record=0)
    assert '"policy.onnx.data"' in (tmp_path / "results/report.json").read_text()


def test_onnx_that_does_not_fit_names_both_shapes():
    torch.onnx.export(mlp(7), (torch.zeros(1, 7),), "policy.onnx", dynamo=False)
    with pytest.raises(PolicyEvalError, match=r"shape \(7,\) for each episode, but the task's is \(2,\)"):
        evaluate("policy.onnx", Slider())


class Remembers(torch.nn.Module):
    """Keeps the first row in a plain attribute, and broadcasts it over any batch without a word."""

    def __init__(self):
        super().__init__()
        self.before = torch.zeros(1)

    def forward(self, obs, deterministic: bool = False):
        action, self.before = obs[:, :1] + self.before, obs[0, :1]
        return action if deterministic else action + torch.randn_like(action)


def test_torchscript_gets_the_action_mode_and_keeps_plain_attributes_apart():
    torch.jit.script(Remembers()).save("policy.pt")
    expected = STEPS[:, :, :1] + np.concatenate([np.zeros((1, 5, 1)), STEPS[:-1, :, :1]])
    assert_acts("policy.pt", expected)
    assert abs(load_policy("policy.pt", Slider(), actions="sampled")(STEPS[0]) - expected[0]).max() > 0.1


@pytest.mark.parametrize("reference", ["script.pt", "export.pt2", "model.onnx", "whole.pt"])
def test_every_format_is_clipped_by_the_same_rule_and_warns_of_nothing(reference):
    loud, example = torch.nn.Linear(2, 1).eval(), (torch.zeros(1, 2),)
    loud.load_state_dict({"weight": torch.zeros(1, 2), "bias": torch.tensor([3.0])})
    {
        "script.pt": lambda: torch.jit.script(loud).save(reference),
        "export.pt2": lambda: torch.export.save(torch.export.export(loud, example), reference),
        "model.onnx": lambda: torch.onnx.export(loud, example, reference, dynamo=False),
        "whole.pt": lambda: torch.save(loud, reference),
    }[reference]()
    # Counter pays the action that it is given, for five steps, and clips nothing itself.
    with warnings.catch_warnings(action="error"):
        (episode,) = evaluate(reference, GymTask(Counter), episodes=1, batch=1, trust=True, clip=True).episodes
    assert (episode.total_reward, episode.clipped_steps) == (5, 5)
