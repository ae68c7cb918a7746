"""The memory budget of a batch's traces, for environments. MujocoTask's is tested beside each of its engines."""

import re
import tracemalloc

import numpy as np
import pytest
import torch
from toys import Counter

from pytest_policyeval import GymTask, PolicyEvalError, TensorTask, evaluate
from pytest_policyeval.tasks import trace_budget

MIB = 2**20


class Endless(Counter):
    def outcome(self, action):
        return 0.0, False, False, {name: self.t / ord(name) for name in "abcdefgh"}


class EndlessRows:
    single_action_space = Counter.action_space

    def __init__(self, num_envs, seed, device):
        self.num_envs = num_envs
        self.rows, self.t = torch.arange(num_envs, dtype=torch.float32, device=device), 0

    def reset(self, seed=None):
        return self.rows[:, None], {}

    def step(self, action):
        self.t += 1
        never = self.rows < 0
        return (
            self.rows[:, None],
            self.rows,
            never,
            never,
            {"final_obs": self.rows[:, None], "t": self.rows * 0 + self.t},
        )


def gym_task(numbers, start=1, **options):
    return GymTask(
        Endless, signals=lambda env, info: {"scan": np.ones(numbers, "f4")} if env.t >= start else {}, **options
    )


def tensor_task(numbers, start=1, **options):
    def signals(observation, info):
        return {"scan": torch.ones(len(observation), numbers)} if info["t"][0] >= start else {}

    return TensorTask(EndlessRows, signals=signals, **options)


@pytest.mark.parametrize("task", [gym_task, tensor_task])
def test_a_batch_that_would_pass_the_budget_is_refused_at_its_first_step(task):
    # 1,000 steps of 10 episodes, at a million bytes each.
    message = r"at step 1 .* 9\.3 GiB, and a batch may keep 2 GiB.*'scan', with 1,000,\d{3} bytes.*batch to 2 or less"
    with pytest.raises(PolicyEvalError, match=message):
        evaluate("noop", task(250_000, max_steps=1000), episodes=10, batch=10)


@pytest.mark.parametrize("task", [gym_task, tensor_task])
@pytest.mark.parametrize("options", [{}, {"max_steps": 1000, "start": 20}], ids=["no time limit", "a late signal"])
def test_what_the_first_step_cannot_tell_is_refused_as_it_grows(task, options, monkeypatch):
    monkeypatch.setattr(trace_budget, "MAX_TRACE_BYTES", 16 * MIB)
    with pytest.raises(PolicyEvalError, match=r"would pass .*'scan'.*lower the batch, shorten") as error:
        evaluate("noop", task(10_000, **options), episodes=4, batch=4)
    # The budget holds 104 steps of 160,000 bytes. A Gymnasium environment is weighed at every 32nd.
    kept = int(re.search(r"at step (\d+)", str(error.value))[1]) - options.get("start", 1)
    assert abs(kept - 104) < (32 if task is gym_task else 2)


@pytest.mark.parametrize("task", [gym_task, tensor_task])
def test_the_batch_that_is_advised_fits(task, monkeypatch):
    monkeypatch.setattr(trace_budget, "MAX_TRACE_BYTES", 16 * MIB)
    with pytest.raises(PolicyEvalError, match="batch to 4 or less"):
        evaluate("noop", task(10_000, max_steps=100), episodes=8, batch=8)
    assert [row.steps for row in evaluate("noop", task(10_000, max_steps=100), episodes=4, batch=4).episodes] == [
        100
    ] * 4


def test_numbers_in_info_count_as_the_memory_that_they_take(monkeypatch):
    monkeypatch.setattr(trace_budget, "MAX_TRACE_BYTES", 4 * MIB)
    evaluate("noop", GymTask(Counter), episodes=1)
    tracemalloc.start()
    try:
        with pytest.raises(PolicyEvalError, match="would pass"):
            evaluate("noop", GymTask(Endless), episodes=16, batch=16)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 3 * MIB < peak < 5 * MIB
