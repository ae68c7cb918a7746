"""Policies on a GPU. The tests without the `gpu` mark check what is decided on the host."""

import json
import subprocess
import sys
import warnings
import zipfile
from contextlib import closing
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from toys import Slider

from pytest_policyeval import GateFailed, PolicyEvalError, evaluate, load_policy
from pytest_policyeval.policies.formats.checkpoint_file import LoadSettings
from pytest_policyeval.policies.formats.torch.policy import ExportedPolicy
from pytest_policyeval.policies.formats.torch.torchscript import move_constants
from pytest_policyeval.policies.loading import open as opening
from pytest_policyeval.policies.references.resolve import locate
from pytest_policyeval.tasks.open import open_simulation
from pytest_policyeval.tasks.protocol import SimulationOptions

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
OBSERVATIONS = np.array([[0.25, 0.5], [0.125, -0.5]], np.float32)
CUDA = "CUDAExecutionProvider"


def checkpoint_in(folder):
    (evaluation,) = json.loads(Path(folder, "report.json").read_text())["evaluations"]
    return evaluation["result"]["checkpoint"]


SETTINGS = """
import torch
from pytest_policyeval.arrays.gpu_arithmetic import asked_arithmetic
from pytest_policyeval.rollout.loop import repeatable

torch.cuda.is_available = lambda: True
backends = torch.backends
for setting, undo in [
    ("", ""),
    ("backends.cudnn.benchmark = True", "backends.cudnn.benchmark = False"),
    ("torch.set_float32_matmul_precision('high')", "torch.set_float32_matmul_precision('highest')"),
]:
    exec(setting)
    asked = asked_arithmetic()
    with repeatable(0):
        print(backends.cudnn.allow_tf32, asked.tf32, asked.kernel_search, end=" ")
    print(backends.cudnn.allow_tf32)
    exec(undo)
if hasattr(backends, "fp32_precision"):
    backends.fp32_precision = "tf32"
    backends.cuda.matmul.fp32_precision = "ieee"
    assert asked_arithmetic().tf32
"""


def test_tf32_and_kernel_search_are_on_only_if_the_user_turned_them_on():
    # Torch's settings cannot all be put back, so this has a process of its own.
    printed = subprocess.check_output([sys.executable, "-c", SETTINGS], text=True).splitlines()
    assert printed == ["False False False True", "False False True True", "True True False True"]


class Convolves(torch.nn.Module):
    """Its action is 1 + 2**-12 less 1. TF32 has too few bits for that, and gives 0."""

    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.eye(64).reshape(64, 64, 1, 1))

    def forward(self, observation):
        picture = observation.new_full((len(observation), 64, 32, 32), 1 + 2**-12)
        return torch.nn.functional.conv2d(picture, self.weight)[:, :1, 0, 0] - 1


@pytest.mark.gpu
def test_a_convolution_keeps_all_its_bits_and_the_report_says_so():
    rows = [
        evaluate(Convolves(), Slider(), episodes=4, device=device, out=device, record=0).episodes
        for device in ("cpu", "cuda")
    ]
    assert [row.digest for row in rows[0]] == [row.digest for row in rows[1]]
    assert checkpoint_in("cuda")["gpu"] == {"tf32": False, "kernel_search": False}


def test_the_report_names_the_device_of_a_module_that_a_function_holds(monkeypatch):
    module = torch.nn.Linear(2, 1)
    monkeypatch.setattr(opening, "device_of", lambda found: "cuda:1" if found is module else "cpu")
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)

    def policy(observation):
        return module(torch.tensor(observation).float())

    evaluate(policy, Slider(), episodes=2, device="cpu", out="out", record=0)
    checkpoint = checkpoint_in("out")
    assert (checkpoint["device"], checkpoint["gpu"]) == ("cuda:1", {"tf32": False, "kernel_search": True})
    assert "on cuda:1, TF32 off, kernel search on" in Path("out/report.html").read_text()


def test_a_gpu_in_the_machine_does_not_excuse_a_numpy_policy_that_does_not_repeat(monkeypatch):
    def noisy(observation):
        return 0.5 + np.random.default_rng().uniform(0, 1e-6, (len(observation), 1))

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(GateFailed, match="replay"):
        evaluate(noisy, Slider(), episodes=4, device="cpu", verify=True, spot_check=False)


def test_a_full_gpu_is_an_error_with_the_cure():
    def policy(observation):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    with pytest.raises(PolicyEvalError, match=r"out of memory\.\nLower --policy-batch"):
        evaluate(policy, Slider(), episodes=2)


@pytest.fixture
def onnx_file():
    module = torch.nn.Linear(2, 1).eval()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (torch.zeros(1, 2),), "policy.onnx", dynamo=False)
    return "policy.onnx"


@pytest.mark.skipif(CUDA in onnxruntime.get_available_providers(), reason="this build has CUDA")
@pytest.mark.filterwarnings("ignore:Specified provider")
@pytest.mark.parametrize(("listed", "cure"), [([], "Install onnxruntime-gpu"), ([CUDA], "could not start CUDA")])
def test_onnx_says_when_it_runs_on_the_cpu(listed, cure, onnx_file, monkeypatch):
    """A provider that is listed and cannot start makes the real session fall back."""
    asked, session = [], onnxruntime.InferenceSession

    def watched(path, options, providers):
        asked.extend(providers[:-1])
        return session(path, options, providers=providers)

    monkeypatch.setattr(opening, "choose_device", lambda device: "cuda:0")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [*listed, "CPUExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "InferenceSession", watched)
    with pytest.warns(UserWarning, match=f"policy.onnx: it ran on the CPU, and not on cuda:0. .*{cure}"):
        evaluate(onnx_file, Slider(), episodes=2, out="out", record=0)
    assert (checkpoint_in("out")["device"], checkpoint_in("out")["gpu"]) == ("cpu", None)
    options = {"device_id": "0", "use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"}
    assert asked == [(name, options) for name in listed]


def test_workers_with_and_without_a_gpu_agree_on_an_onnx_policy(onnx_file, monkeypatch):
    monkeypatch.setattr(opening, "choose_device", lambda device: device)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    source, task = locate(onnx_file, Path.cwd(), "Slider"), Slider()
    with closing(open_simulation(task, SimulationOptions())) as simulation:
        first, second = (
            opening.open_policy(source, task, simulation, LoadSettings(device)).setup for device in ("cuda:1", "cpu")
        )
    assert (first, first.device_notice.kind, second.device_notice) == (second, "ONNX on the CPU", None)


@pytest.mark.gpu
def test_onnx_runs_on_the_gpu_or_says_that_it_did_not(onnx_file):
    with warnings.catch_warnings(record=True, action="always") as caught:
        evaluate(onnx_file, Slider(), episodes=2, device="cuda", out="out", record=0)
    noticed = any("it ran on the CPU" in str(each.message) for each in caught)
    assert checkpoint_in("out")["device"] == ("cpu" if noticed else "cuda")


class Padded(torch.nn.Module):
    """Adds the observation's numbers and a 1, which it makes on a device that tracing writes down."""

    def forward(self, observation):
        one = torch.ones(observation.shape[0], 1)
        return torch.cat([observation, one], dim=1).sum(dim=1, keepdim=True)


def traced():
    torch.jit.trace(torch.nn.Sequential(Padded()), torch.zeros(1, 2)).save("traced.pt")
    return "traced.pt"


def test_a_file_that_was_traced_on_the_cpu_runs_on_another_device():
    module = torch.jit.load(traced())
    move_constants(module, "meta")
    assert module(torch.zeros(3, 2, device="meta")).device.type == "meta"


def test_a_file_that_was_traced_on_a_gpu_runs_on_the_cpu():
    with zipfile.ZipFile(traced()) as source, zipfile.ZipFile("from_gpu.pt", "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b'torch.device("cpu")', b'torch.device("cuda:0")'))
    assert b"cuda:0" in Path("from_gpu.pt").read_bytes()
    policy = load_policy("from_gpu.pt", Slider(), device="cpu")
    assert policy(OBSERVATIONS).tolist() == [[1.75], [0.625]]


class Branches(torch.nn.Module):
    def forward(self, observation):
        if observation.device == torch.device("cuda:0"):
            observation = observation * 0
        return observation.sum(dim=1, keepdim=True)


def test_a_device_that_the_code_compares_with_stays():
    torch.jit.script(Branches()).save("branches.pt")
    assert load_policy("branches.pt", Slider(), device="cpu")(OBSERVATIONS).tolist() == [[0.75], [-0.375]]


def test_code_that_cannot_be_moved_is_refused_with_the_cure():
    module = torch.jit.script(Padded())
    move_constants(module, "meta")
    with pytest.raises(PolicyEvalError, match=r"another device than meta.*--policy-device=cpu.*device=x\.device"):
        ExportedPolicy(module, "meta").act_on_device(torch.zeros(3, 2))


@pytest.mark.gpu
def test_torchscript_from_the_cpu_runs_on_a_gpu_or_is_refused():
    assert load_policy(traced(), Slider(), device="cuda")(OBSERVATIONS).tolist() == [[1.75], [0.625]]
    torch.jit.script(Padded()).save("scripted.pt")
    with pytest.raises(PolicyEvalError, match="another device than cuda"):
        evaluate("scripted.pt", Slider(), episodes=2, device="cuda")
