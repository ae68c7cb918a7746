"""A checkpoint's `observe` and `act` functions."""

import json
import operator
from contextlib import ExitStack
from functools import partial

import gymnasium
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from policy_server import array, packed, server
from server_recipes import outcomes, run_recipe
from toys import RULE, Counter, Slider

from pytest_policyeval import Checkpoint, GymTask, PerEpisode, PolicyEvalError, TensorTask, evaluate, load_policy, stamp
from pytest_policyeval.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore:.*is a server", "ignore::DeprecationWarning")

HOST = GymTask(Counter)


class CountsOnDevice:
    """Counter's episodes, as tensors."""

    single_action_space = Counter.action_space

    def __init__(self, num_envs, seed, device):
        self.num_envs = num_envs
        self.seeds = torch.arange(seed, seed + num_envs, dtype=torch.float32)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.observe(), {}

    def observe(self):
        return torch.stack([self.seeds, torch.full_like(self.seeds, self.t)], dim=1)

    def step(self, action):
        self.t += 1
        over = torch.full((self.num_envs,), self.t == 5)
        return self.observe(), action[:, 0], torch.zeros_like(over), over, {}

    def close(self):
        pass


DEVICE = TensorTask(CountsOnDevice)


def returns(policy, task=HOST, **keywords):
    return [row.total_reward for row in evaluate(policy, task, episodes=6, batch=3, device="cpu", **keywords).episodes]


class RunningSum(torch.nn.Module):
    """Adds up the batches that it has seen, and so shows any call too many or too few."""

    def reset(self):
        self.total = 0

    def forward(self, batch):
        self.total = self.total + batch
        return self.total


class NumpySum:
    def reset(self):
        self.total = 0

    def __call__(self, batch):
        assert isinstance(batch, np.ndarray)
        self.total = self.total + batch
        return self.total


class Scales(torch.nn.Module):
    def forward(self, batch):
        return (batch[..., :1] + batch[..., 1:]) / 256

    def value(self, batch):
        return batch[:, 0]


def scales(batch):
    return (batch[..., :1] + batch[..., 1:]) / 256


def with_two_sums(seed):
    """The return of `scales` between two running sums."""
    return np.cumsum(np.cumsum(seed + np.arange(5)) / 256).sum()


@pytest.mark.parametrize("task", [HOST, DEVICE], ids=["host", "device"])
@pytest.mark.parametrize("function", [RunningSum, NumpySum])
@pytest.mark.parametrize("kind", ["module", "function", "per episode", "file", "server"])
def test_each_is_called_once_in_every_step_and_is_reset(kind, function, task):
    with ExitStack() as stack:
        policy = {"module": Scales(), "function": scales, "per episode": PerEpisode(lambda task: scales)}.get(kind)
        if kind == "file":
            policy = "scales.pt"
            torch.jit.trace(Scales(), torch.zeros(3, 2)).save(policy)
        if kind == "server":
            policy = stack.enter_context(server(lambda request, _: packed(scales(array(request["state"])))))
        found = returns(Checkpoint(policy, observe=function, act=function()), task)
    assert found == [with_two_sums(seed) for seed in range(6)]


def test_torch_modules_stay_on_the_device(monkeypatch):
    monkeypatch.setattr("pytest_policyeval.policies.calling.driver.Driver.act", None)
    found = returns(Checkpoint(Scales(), observe=RunningSum(), act=RunningSum()), DEVICE, spot_check=False)
    assert found == [with_two_sums(seed) for seed in range(6)]


def test_with_chunks_both_still_see_single_steps():
    def plan(batch):
        # Two joints, of which the task takes the second.
        return np.stack([np.tile(scales(batch) * (step + 1), 2) for step in range(3)], axis=1)

    found = returns(Checkpoint(plan, chunk=2, observe=NumpySum, act=lambda actions: actions[:, 1:]))
    sums = [np.cumsum(seed + np.arange(5)) / 256 for seed in range(6)]
    assert found == [3 * each[0] + 3 * each[2] + each[4] for each in sums]


def test_text_reaches_the_policy_for_each_row_and_act_may_pick_from_a_tuple():
    def policy(batch):
        assert (batch["prompt"], batch["names"]) == (["lift"] * 3, ["a", "b", "c"])
        return torch.tensor(batch["state"][:, :1] / 8), np.zeros(3)

    def observe(batch):
        return {"state": batch, "prompt": "lift", "names": list("abc")}

    assert returns(Checkpoint(policy, observe=observe, act=operator.itemgetter(0))) == [5 * i / 8 for i in range(6)]


@pytest.mark.parametrize("reader", ["act", "policy"])
def test_what_observe_stores_in_a_shared_object_is_not_reset_in_mid_step(reader):
    class Memory:
        last = 0

        def reset(self):
            self.last = 0

        def store(self, batch):
            self.last = batch[:, :1] / 8
            return batch[:, :1] * 0

        def add_to(self, actions):
            return actions + self.last

    memory = Memory()
    adds = {"policy": np.copy, reader: lambda actions: memory.add_to(actions)}
    checkpoint = Checkpoint(adds["policy"], observe=lambda batch: memory.store(batch), act=adds.get("act"))
    assert returns(checkpoint) == [5 * seed / 8 for seed in range(6)]


def never_forgets():
    total = 0

    def leaky(batch):
        nonlocal total
        total = total + batch / 16
        return total

    return leaky


def centres(batch):
    return batch - batch.mean(axis=0)


@pytest.mark.parametrize("served", [False, True])
@pytest.mark.parametrize("option", ["observe", "act"])
@pytest.mark.parametrize(("make", "leak"), [(never_forgets, "keeps state"), (lambda: centres, "mixes the rows")])
def test_the_spot_check_sees_their_state_and_sends_a_server_nothing(served, option, make, leak):
    requests = []

    def answer(request, connection):
        requests.append(request)
        return packed(scales(array(request["state"])))

    with server(answer) as address, pytest.raises(PolicyEvalError, match=f"{option}=.*It {leak}"):
        returns(Checkpoint(address if served else scales, **{option: make()}))
    assert len(requests) == 3 * 5 * served


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"observe": lambda batch: batch[0]}, r"observe function returned shape \(2,\), given shape \(3, 2\)"),
        ({"observe": lambda batch: None}, "observe function returned a NoneType"),
        ({"observe": lambda batch: batch["pixels"]}, r"(?s)its observe function broke.*IndexError.*pixels"),
        ({"observe": lambda batch: {"x": batch}}, r"its observe function gave it shape \{'x': \(3, 2\)\}"),
        ({"act": lambda actions: actions[:, 0]}, r"through its act function, .* shape \(3,\), but the task takes"),
        ({"act": "numpy"}, "Write act=module:function"),
        ({"act": "numpy:pi"}, "act=numpy:pi is a float"),
        ({"observe": "numpy:nothing"}, "numpy:nothing could not be imported"),
        ({"observe": 3}, "observe must be a function"),
    ],
)
def test_errors_say_which_function_is_at_fault(options, message):
    with pytest.raises(PolicyEvalError, match=message):
        returns(Checkpoint(scales, **options))


def test_a_built_in_policy_takes_neither():
    with pytest.raises(PolicyEvalError, match="Leave out observe and act"):
        returns(Checkpoint("random", act=np.negative))


def test_an_adversary_has_its_own_and_verify_accepts_them():
    class Pushed(Slider):
        def disturb(self, sim, action):
            sim.ctrl[:] += action

    adversary = Checkpoint(scales, observe=NumpySum, act=lambda actions: actions * 0 + 0.5)
    found = returns("noop", Pushed(), adversary=adversary, verify=True)
    assert found == returns(lambda batch: np.full((len(batch), 1), 0.5), Pushed())


def test_load_policy_applies_them():
    policy = load_policy(Checkpoint(scales, observe=np.square, act="numpy:negative"), HOST)
    assert policy(np.array([[8.0, 8.0]])).tolist() == [[-0.5]]


def test_the_recipe_compares_two_policies_with_different_inputs(project):
    def angle_and_speed(observation):
        return np.array([np.arctan2(observation[1], observation[0]), observation[2]])

    def as_in_training():
        env = gymnasium.wrappers.RescaleAction(gymnasium.make("Pendulum-v1"), np.float32(-1), np.float32(1))
        return gymnasium.wrappers.TransformObservation(env, angle_and_speed, gymnasium.spaces.Box(-8, 8, (2,)))

    old = sb3.SAC("MlpPolicy", as_in_training(), seed=0, buffer_size=1, policy_kwargs={"net_arch": [8]})
    old.save(project.path / "old.zip")
    sb3.A2C("MlpPolicy", "Pendulum-v1", seed=0).save(project.path / "new.zip")
    assert run_recipe(project, "Policies with different inputs", None, "--episodes=3").code == 0
    assert "other action bounds" not in [notice["kind"] for notice in project.evaluation()["notices"]]
    for seed, (_, steps, total) in enumerate(outcomes(project, "baseline")):
        env = as_in_training()
        observation, expected = env.reset(seed=seed)[0], 0
        for _ in range(200):
            observation, reward, *_ = env.step(old.predict(observation, deterministic=True)[0])
            expected += reward
        assert (steps, total) == (200, pytest.approx(expected, rel=1e-4))


@pytest.fixture
def pushes(tmp_path):
    module = torch.nn.Linear(2, 1)
    torch.nn.init.ones_(module.weight)
    torch.nn.init.zeros_(module.bias)
    torch.jit.trace(module, torch.zeros(3, 2)).save(tmp_path / "pushes.pt")
    return tmp_path / "pushes.pt"


def times(factor):
    return lambda actions: factor * actions


def multiply(actions, factor):
    return factor * actions


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        (times(2), times(2), True),
        (np.negative, "numpy:negative", True),
        (np.negative, None, False),
        (times(2), times(3), False),
        (lambda actions: actions / 2, lambda actions: actions / 3, False),
        (partial(multiply, factor=2), partial(multiply, factor=3), False),
        (torch.nn.Hardtanh(0, 0.1), torch.nn.Hardtanh(0, 0.2), False),
        (torch.nn.Linear(1, 1), torch.nn.Linear(1, 1), False),
    ],
)
def test_one_file_is_the_same_checkpoint_only_with_the_same_functions(pushes, first, second, same, recwarn):
    evaluate(Checkpoint(pushes, act=first), Slider(), compare=Checkpoint(pushes, act=second), episodes=2)
    assert any("are the same checkpoint" in str(warning.message) for warning in recwarn) == same


def test_a_stamp_says_what_it_cannot_tell(pushes):
    stamp(pushes, HOST)
    with pytest.warns(UserWarning, match="The task has changed.*cannot tell whether observe can make up for that"):
        evaluate(Checkpoint(pushes, observe=np.negative), Slider(), episodes=2)


ADAPTERS = """
from pytest_policyeval import Checkpoint

def flip(batch):
    return -1 * batch

flipped = Checkpoint("../pushes.pt", act=lambda actions: -actions)
"""


@pytest.mark.parametrize(
    ("reference", "label"),
    [
        ("../pushes.pt,observe=adapters:flip", "../pushes.pt,observe=adapters:flip"),
        ("adapters:flipped,observe=numpy:abs", "../pushes.pt,observe=numpy:abs,act=<lambda>"),
    ],
)
def test_they_reach_workers_and_replay_commands(project, pushes, reference, label):
    project.write("test_eval.py", RULE)
    project.write("adapters.py", ADAPTERS)
    run = project.run(f"--policy={reference}", "--compare=../pushes.pt", "--episodes=4", "--policy-batch=2", "-n", 2)
    evaluation = project.evaluation()
    assert (evaluation["result"]["succeeded"], evaluation["baseline"]["succeeded"]) == (0, 4)
    assert project.rows()[0]["checkpoint"] == label
    replay = next(command for command in run.commands() if "episode-" in command[0])
    assert f"--policy={reference}" in replay
    assert project.run(*replay).code == 1


def test_an_edit_makes_another_checkpoint_for_the_cache_and_for_saved_runs(project, pushes, capsys):
    project.write("test_eval.py", RULE)
    seen = []
    for run, factor in enumerate(("-1", "-1", "+1")):
        project.write("adapters.py", ADAPTERS.replace("-1", factor))
        flags = ("--episodes=4", "--policy-cache=cache", f"--policy-out=runs/{run}")
        assert project.run("--policy=../pushes.pt,act=adapters:flip", *flags).code == 0
        (evaluation,) = json.loads((project.path / "runs" / str(run) / "report.json").read_text())["evaluations"]
        seen.append((evaluation["result"]["succeeded"], evaluation["result"]["cost"]["cached_episodes"]))
    assert seen == [(0, 0), (0, 4), (4, 0)]
    capsys.readouterr()
    assert main(["report", str(project.path / "runs"), "--json"]) == 0
    assert [row["episodes"] for row in json.loads(capsys.readouterr().out)["rows"]] == [4, 4]
