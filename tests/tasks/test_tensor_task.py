"""Vector environments that reset themselves."""

import dataclasses
from functools import partial
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers.vector import NormalizeObservation
from torch.overrides import TorchFunctionMode
from toys import Counter, survives

from pytest_policyeval import GymTask, PolicyEvalError, TensorTask, evaluate
from pytest_policyeval.tasks import open as opening

# Gymnasium 1.0 has no modes to choose from.
AutoresetMode = getattr(gymnasium.vector, "AutoresetMode", ())
needs_modes = pytest.mark.skipif(not AutoresetMode, reason="needs Gymnasium 1.1")


class Looping:
    """step_tensor's contract. Every fourth seed violates at step 2, again and again; the others last 50 steps."""

    action_space = Counter.action_space

    def __init__(self, num_envs, seed, device):
        self.num_envs, self.device = num_envs, device
        self.seeds = torch.arange(seed, seed + num_envs, device=device)
        self.buffer = torch.zeros(num_envs, 2, device=device)

    def reset(self):
        self.buffer[:, 0] = self.seeds
        return self.buffer

    def step_tensor(self, action):
        assert (action.dtype, action.device.type) == (torch.float32, self.device.partition(":")[0])
        self.buffer[:, 1] += 1
        failed = (self.seeds % 4 == 0) & (self.buffer[:, 1] == 2)
        timeouts = self.buffer[:, 1] == 50
        self.buffer[:, 1] *= ~(failed | timeouts)
        return self.buffer, torch.where(failed, -1.0, 1.0), failed | timeouts, timeouts, action[:, 0] - 0.5


def to_torch(env):
    return gymnasium.wrappers.vector.NumpyToTorch(env)


def network():
    module = torch.nn.Linear(2, 1)
    torch.nn.init.zeros_(module.weight)
    torch.nn.init.constant_(module.bias, 3)
    return module


DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("batch", [1, 7, 64])
@pytest.mark.parametrize("policy", [network, lambda: lambda observation: np.full((len(observation), 1), 3.0)])
def test_only_first_episodes_count_and_exactly_as_many_as_asked(batch, policy, device):
    evaluation = evaluate(policy(), TensorTask(Looping), episodes=20, batch=batch, device=device)
    assert (evaluation.success.count, evaluation.safe.count, evaluation.success.n) == (15, 15, 20)
    assert [(row.steps, row.total_reward, row.ending, row.clipped_steps) for row in evaluation.episodes] == [
        (2, 0, "terminated", 2) if seed % 4 == 0 else (50, 50, "time limit", 50) for seed in range(20)
    ]


@pytest.mark.filterwarnings("ignore:The task was simulated on a GPU")
def test_an_ordinary_step_never_reads_a_tensor_on_the_host(monkeypatch):
    # The spot check tapes a task on a GPU without waiting for it, and reads one on the CPU as it goes.
    monkeypatch.setattr(opening, "replace", lambda setup, **new: dataclasses.replace(setup, **new | {"on_gpu": True}))

    class Reads(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__int__", "__array__"):
                read_at.add(len(steps))
            return function(*args, **(kwargs or {}))

    class Counting(Looping):
        def step_tensor(self, action):
            steps.append(None)
            return super().step_tensor(action)

    steps, read_at = [], set()
    with Reads():
        evaluate(network(), TensorTask(Counting), episodes=8, batch=8, device="cpu")
    assert read_at == {0, 1, 16, 32, 48, 64}


class Sliding(Counter):
    """Goes from 0 to 1 in 2 steps for even seeds and 20 for odd ones. Its next episode starts at -7."""

    def reset(self, *, seed=None, options=None):
        self.length, self.x = (20 if seed % 2 else 2, 0.0) if seed is not None else (3, -7.0)
        return super().reset(seed=seed or 0)[0], {"x": -7.0, "fresh": 1.0}

    def observe(self):
        return np.array([self.episode_seed, self.x])

    def step(self, action):
        self.x += 1 / self.length
        return super().step(action)

    def outcome(self, action):
        over = self.t == self.length
        return -1.0, over and self.length < 5, over, {"x": self.x, "over": np.bool_(over)}


class ToTorch(gymnasium.vector.VectorWrapper):
    """Tensors throughout, with the last observations as one tensor, as simulators on a device give them."""

    def reset(self, *, seed=None, options=None):
        options = options and {"reset_mask": options["reset_mask"].numpy()}
        observation, _ = self.env.reset(seed=seed, options=options)
        return torch.tensor(observation), {}

    def step(self, action):
        *values, info = self.env.step(action.numpy())
        if "final_obs" in info:
            info["final_obs"] = np.array([np.zeros(2) if each is None else each for each in info["final_obs"]])
        return *map(torch.tensor, values), self.converted(info)

    def converted(self, value):
        if isinstance(value, dict):
            return {key: self.converted(inner) for key, inner in value.items()}
        return torch.tensor(value.astype(bool) if value.dtype == object else value)


def vector(mode, wrapper=lambda env: env, env=Sliding):
    return lambda num_envs, seed, device: wrapper(SyncVectorEnv([env] * num_envs, autoreset_mode=mode))


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("wrapper", [lambda env: env, ToTorch], ids=["numpy", "torch"])
def test_nothing_of_the_next_episode_reaches_the_last_step(mode, wrapper):
    def ends_at_1(episode):
        for name in ("x", "seen", "safety margin"):
            episode.check(name, np.allclose(episode.trace[name], np.arange(1, episode.steps + 1) / episode.steps))
        episode.check("info", episode.info["x"] == pytest.approx(1) and episode.info["over"])
        episode.check("nothing from the reset", "fresh" not in episode.trace)

    task = TensorTask(
        vector(mode, wrapper),
        signals=lambda observation, info: {"seen": observation[:, 1]},
        margins=lambda observation, info: info["x"],
    )
    evaluation = evaluate(network(), task, rules=ends_at_1, episodes=6, batch=4, device="cpu")
    assert [row.missed for row in evaluation.episodes] == [()] * 6
    assert [(row.total_reward, row.ending) for row in evaluation.episodes] == [
        (-2, "terminated"),
        (-20, "time limit"),
    ] * 3


class Buffered:
    """It waits to be reset, and then overwrites the arrays that its last step returned. Every row ends at x = -1."""

    single_action_space = Counter.action_space

    def __init__(self, num_envs, seed, device):
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": AutoresetMode.DISABLED}
        self.x, self.over = np.zeros(num_envs), np.zeros(num_envs, bool)

    def reset(self, seed=None, options=None):
        rows = options["reset_mask"] if options else slice(None)
        self.x[rows], self.over[rows] = 1, False
        return self.x[:, None], {}

    def step(self, action):
        self.x -= 1
        self.over[:] = self.x < 0
        return self.x[:, None], self.x, self.over, np.zeros(self.num_envs, bool), {"x": self.x}


@pytest.mark.filterwarnings("ignore:.*distinct episode")
@needs_modes
def test_our_own_reset_does_not_overwrite_the_last_step():
    evaluation = evaluate("noop", TensorTask(Buffered, margins=lambda _, info: info["x"]), episodes=2, batch=2)
    assert [(row.safe, row.total_reward) for row in evaluation.episodes] == [(False, -1)] * 2


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("wrapper", [lambda env: env, to_torch], ids=["numpy", "torch"])
def test_it_gives_the_episodes_of_the_single_environment(mode, wrapper):
    if wrapper is to_torch and mode is AutoresetMode.SAME_STEP:
        pytest.skip("Gymnasium's wrapper cannot convert its own final_obs")

    def leans(observation):
        return (observation[:, 2] > 0).astype(int)

    task = TensorTask(vector(mode, wrapper, partial(gymnasium.make, "CartPole-v1")), max_steps=40)
    ours, theirs = (
        evaluate(leans, each, rules=survives, episodes=12, batch=5).episodes
        for each in (task, GymTask("CartPole-v1", max_steps=40))
    )
    assert [row.digest for row in ours] == [row.digest for row in theirs]
    assert [row.success for row in ours] == [row.success for row in theirs]
    assert 0 < sum(row.success for row in ours) < 12


def test_a_truncation_before_max_steps_is_cut_short():
    evaluation = evaluate("noop", TensorTask(Looping, max_steps=60), rules=survives, episodes=2, batch=2)
    assert [row.ending for row in evaluation.episodes] == ["terminated", "cut short"]


def test_an_environment_whose_inner_simulator_points_back_at_it_runs():
    def make(num_envs, seed, device):
        env = Looping(num_envs, seed, device)
        env.env = SimpleNamespace(env=env)
        return env

    evaluation = evaluate("noop", TensorTask(make), episodes=2, batch=2)
    assert [row.steps for row in evaluation.episodes] == [2, 50]


class Hiding(gymnasium.vector.VectorWrapper):
    def step(self, action):
        *values, info = self.env.step(action)
        return *values, {key: value for key, value in info.items() if "final" not in key}


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (TensorTask(vector("SameStep", Hiding), margins=lambda seen, info: seen[:, 1]), "describe the next episode"),
        (TensorTask(vector("NextStep", NormalizeObservation)), "still updating its observation statistics"),
        (TensorTask(lambda num_envs, seed, device: Looping(3, seed, device)), "asked for 4 environments, and made 3"),
        (TensorTask(lambda num_envs, seed, device: Counter()), "For a single environment, use GymTask"),
        (TensorTask(Looping, margins=lambda seen, info: seen[:, 1]), "gives the margins itself"),
    ],
)
@needs_modes
def test_what_would_give_a_wrong_number_is_refused(task, message):
    with pytest.raises(PolicyEvalError, match=message):
        evaluate("noop", task, episodes=4, batch=4)


@needs_modes
def test_a_module_is_checked_at_every_step():
    class Turns(torch.nn.Module):
        def __init__(self, first, later):
            super().__init__()
            self.first, self.later = first, later

        def reset(self):
            self.next = self.first

        def forward(self, observation):
            self.next, action = self.later, self.next
            return action

    with pytest.warns(UserWarning, match="the action was not finite"):
        rows = evaluate(
            Turns(torch.ones(2, 1), torch.tensor([[1], [torch.inf]])), TensorTask(Looping), episodes=2, batch=2
        )
    assert [(row.steps, row.safe, row.problem) for row in rows.episodes][1] == (1, False, "the action was not finite")
    with pytest.raises(PolicyEvalError, match=r"shape \(2,\), but the task takes \(2, 1\)"):
        evaluate(Turns(torch.ones(2, 1), torch.ones(2)), TensorTask(Looping), episodes=2, batch=2)
    cartpoles = TensorTask(vector("NextStep", env=partial(gymnasium.make, "CartPole-v1")))
    with pytest.raises(PolicyEvalError, match="a discrete action that the task does not have"):
        evaluate(Turns(torch.tensor([0, 1]), torch.tensor([0, 2])), cartpoles, episodes=2, batch=2)


def test_an_adversary_and_recordings(tmp_path):
    class Pushed(Looping):
        def step_tensor(self, action):
            return super().step_tensor(action + self.wind)

    task = TensorTask(Pushed, disturb=lambda env, action: setattr(env, "wind", action))
    assert evaluate("noop", task, adversary="noop", episodes=8, batch=8).success.count == 0
    assert evaluate("noop", task, adversary=network(), episodes=8, batch=8, out=tmp_path / "out").success.count == 6
    assert sorted(path.name for path in tmp_path.glob("out/recordings/*.mcap")) == [
        f"Pushed-episode-{number}-policy.mcap" for number in (0, 4)
    ]
