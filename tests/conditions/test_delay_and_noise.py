"""The two built-in conditions that work on every task, against values worked out by hand."""

from dataclasses import replace

import gymnasium
import numpy as np
import pytest
import scipy.stats
import torch
from toys import Counter, Slider

from pytest_policyeval import GymTask, PolicyEvalError, TensorTask, evaluate, vary


class Echo(Slider):
    """Counter's episodes on MuJoCo: it observes its seed and its step, and pays the action that it is given."""

    time_limit = 0.5

    def act(self, sim, action):
        self.given = action[:, 0]

    def observe(self, sim):
        return sim.asarray([[float(seed), sim.step] for seed in sim.seeds])

    def reward(self, sim):
        return self.given

    def signals(self, sim):
        return {"newest": sim.last_action[:, 0], "x": sim.qpos[:, 0]}


def counters(num_envs, seed, device):
    return gymnasium.vector.SyncVectorEnv([Counter] * num_envs)


KINDS = pytest.mark.parametrize(
    ("task", "engine"),
    [
        (Echo(), "cpu"),
        pytest.param(Echo(), "warp", marks=pytest.mark.warp),
        (GymTask(Counter), "cpu"),
        (TensorTask(counters), "cpu"),
    ],
    ids=["cpu", "warp", "gymnasium", "vector"],
)


def counts_up(observation):
    """0.125, 0.25, and so on."""
    return (observation[:, 1:] + 1) / 8


@KINDS
@pytest.mark.parametrize("initial", [None, -1])
def test_a_delay_holds_back_whole_steps(task, engine, initial):
    conditions = {"late": vary.ActionDelay(0, 6, initial=initial)}
    result = evaluate(counts_up, task, conditions=conditions, episodes=24, batch=12, engine=engine, device="cpu")
    actions = [0.125, 0.25, 0.375, 0.5, 0.625]
    expected = [sum(([initial or actions[0]] * row.conditions["late"] + actions)[:5]) for row in result.episodes]
    assert [row.total_reward for row in result.episodes] == expected
    assert len({row.conditions["late"] for row in result.episodes}) >= 6


def test_last_action_is_the_policys_newest():
    def sees_no_delay(episode):
        assert list(episode.trace["newest"]) == [0.125, 0.25, 0.375, 0.5, 0.625]

    for conditions in ({}, {"late": vary.ActionDelay(0, 3)}):
        assert evaluate(counts_up, Echo(), conditions=conditions, episodes=8, rules=sees_no_delay).success.count == 8


class Watches:
    def __init__(self):
        self.batches = []

    def reset(self, seeds):
        self.batches.append([])

    def __call__(self, observation):
        self.batches[-1].append(observation)
        return np.zeros((len(observation), 1))


@KINDS
def test_noise_is_normal_with_each_rows_deviation_times_the_scale(task, engine):
    policy = Watches()
    conditions = {"noise": vary.ObservationNoise(0.5, 2, scale=[0, 3])}
    options = {"episodes": 200, "batch": 200, "engine": engine, "device": "cpu", "spot_check": False}
    result = evaluate(policy, task, conditions=conditions, **options)
    seen = np.array(policy.batches[-1][:5])
    assert (seen[:, :, 0] == np.arange(200)).all()
    deviations = [3 * row.conditions["noise"] for row in result.episodes]
    standard = (seen[:, :, 1] - np.arange(5)[:, None]) / deviations
    assert scipy.stats.kstest(standard.ravel(), "norm").pvalue > 0.01
    assert abs(np.corrcoef(standard[0], standard[1])[0, 1]) < 0.2


def test_a_rows_noise_depends_on_nothing_but_its_seed():
    def episodes(batch):
        conditions = {"noise": vary.ObservationNoise(0, 1), "late": vary.ActionDelay(0, 2)}
        return evaluate(lambda seen: seen[:, :1], Slider(), conditions=conditions, episodes=9, batch=batch).episodes

    assert episodes(2) == episodes(9)


def test_pictures_get_whole_noise_within_their_range_and_other_parts_none():
    class Camera(Counter):
        def observe(self):
            return {"picture": np.full((20, 20), 250, np.uint8), "count": np.array(self.t), "text": "lift"}

    seen = []

    def policy(observation):
        seen.append(observation)
        return np.zeros((len(observation["count"]), 1))

    evaluate(policy, GymTask(Camera), conditions={"n": vary.ObservationNoise(10, 10)}, episodes=1, spot_check=False)
    picture = seen[-1]["picture"][0]
    assert (picture.dtype, picture.max(), seen[-1]["count"][0], seen[-1]["text"][0]) == (np.uint8, 255, 4, "lift")
    assert (picture == 255).mean() == pytest.approx(scipy.stats.norm.sf(0.45), abs=0.07)


@KINDS
def test_at_nominal_values_episodes_are_those_without_conditions(task, engine):
    policy = torch.nn.Linear(2, 1).double() if isinstance(task, GymTask) else counts_up
    options = {"episodes": 12, "batch": 12, "engine": engine, "device": "cpu"}
    plain = evaluate(policy, task, **options).episodes
    conditions = {"late": vary.ActionDelay(0, 1), "noise": vary.ObservationNoise(0, 1)}
    rows = evaluate(policy, task, conditions=conditions, set={"noise": 0}, **options).episodes
    same = [replace(row, conditions={}, last_seen="") == other for row, other in zip(rows, plain, strict=True)]
    assert same == [row.conditions["late"] == 0 for row in rows]
    assert 0 < sum(same) < 12


def test_a_constant_policy_may_have_a_delay():
    assert len(evaluate("noop", Slider(), conditions={"late": vary.ActionDelay(0, 2)}, episodes=3).episodes) == 3


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        (vary.ObservationNoise(0, 1, scale=[1, 2, 3]), r"but an observation has shape \(2,\)"),
        (vary.ObservationNoise(0, 1, scale={"x": 1}), "but an observation is one array"),
        (vary.ObservationNoise(0, 1, scale=0), "changes nothing"),
        (vary.ActionDelay(0, 1, initial=[0, 0]), r"but an action has shape \(1,\)"),
    ],
)
def test_what_does_not_fit_is_refused(condition, message):
    with pytest.raises(PolicyEvalError, match=message):
        evaluate("random", Slider(), conditions={"c": condition}, episodes=2)
