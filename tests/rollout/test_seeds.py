"""Episodes owe nothing to their neighbours, to earlier batches or to the other checkpoint."""

import functools
import random
import types

import mujoco
import numpy as np
import pytest
import torch
from toys import Counter, Slider

from pytest_policyeval import Checkpoint, GymTask, MujocoTask, PerEpisode, evaluate
from pytest_policyeval.tasks.mujoco.rng import EpisodeRng


def digests(result):
    return [row.digest for row in result.episodes]


@pytest.mark.parametrize("task", [Slider(), "Pendulum-v1"])
def test_twelve_episodes_at_batch_2_start_twelve_ways_and_alike_at_any_width(task):
    narrow, wide = ([row.start for row in evaluate("noop", task, episodes=12, batch=b).episodes] for b in (2, 64))
    assert len(set(narrow)) == 12
    assert narrow == wide


def test_each_row_draws_what_numpy_gives_for_its_seed():
    rng = EpisodeRng([5, 9])
    drawn = rng.uniform(-1, [1, 2]), rng.normal(3, 2, (2, 2)), rng.integers(10, size=3), rng.uniform()
    for row, seed in enumerate([5, 9]):
        own = np.random.default_rng(seed)
        expected = own.uniform(-1, [1, 2]), own.normal(3, 2, (2, 2)), own.integers(10, size=3), own.uniform()
        for ours, theirs in zip(drawn, expected, strict=True):
            np.testing.assert_allclose(ours[row], theirs, rtol=1e-15)


class IgnoresSeed(Counter):
    start = 0

    def observe(self):
        return np.array([self.start, self.t], float)


def test_an_environment_that_ignores_its_seed_is_noticed():
    with pytest.warns(UserWarning, match="100 episodes of noop were 1 distinct episode"):
        evaluate("noop", GymTask(IgnoresSeed))


def test_a_reset_function_serves_such_an_environment():
    task = GymTask(IgnoresSeed, reset=lambda env, seed: setattr(env, "start", seed))
    assert len(set(digests(evaluate("noop", task, episodes=10)))) == 10


class Remembers(Counter):
    """Starts where all its earlier steps left it, and ends at once when pushed."""

    travelled = 0

    def observe(self):
        return np.array([self.episode_seed, self.travelled], float)

    def outcome(self, action):
        self.travelled += 1
        return 0.0, bool(action[0] > 0), self.t == 20, {}


def test_a_fast_and_a_slow_policy_get_the_same_starts():
    result = evaluate(lambda o: np.ones((len(o), 1)), GymTask(Remembers), compare="noop", episodes=12, batch=2)
    assert {row.steps for row in result.episodes} | {row.steps for row in result.baseline.episodes} == {1, 20}
    assert [row.start for row in result.episodes] == [row.start for row in result.baseline.episodes]


def test_starts_that_differ_between_the_sides_are_noticed():
    class Unseeded(Slider):
        def reset(self, sim):
            sim.qpos[:] = np.random.default_rng().uniform(size=(sim.batch, 1))

    with pytest.warns(UserWarning, match="started 8 of 8 episodes from different states"):
        evaluate("noop", Unseeded(), compare="random", episodes=8)


def test_comparing_a_policy_with_itself_is_noticed():
    with pytest.warns(UserWarning, match="same checkpoint"):
        evaluate("random", Slider(), compare="random", episodes=8)


@pytest.mark.parametrize(
    "policy",
    [
        lambda o: np.random.uniform(-1, 1, (len(o), 1)),
        lambda o: torch.rand(len(o), 1),
        lambda o: [[random.random()] for _ in o],
        "random",
    ],
)
def test_a_sampling_policy_repeats_with_the_seed_and_changes_with_it(policy):
    first, again, other = (
        [row.total_reward for row in evaluate(policy, GymTask(Counter), episodes=4, batch=2, seed=seed).episodes]
        for seed in (0, 0, 1)
    )
    assert first == again
    assert len(set(first + other)) == 8


class Pile(MujocoTask):
    model = mujoco.MjSpec.from_string("""
    <mujoco><worldbody>
      <geom type="plane" size="2 2 1"/>
      <body mocap="true" pos="0.3 0 0.1"><geom size="0.1"/></body>
      <body name="box" pos="0 0 0.12"><freejoint name="box"/><geom type="box" size="0.1 0.1 0.1"/></body>
    </worldbody><actuator><motor joint="box" gear="90 0 0 0 0 0"/></actuator></mujoco>""")
    substeps = 5
    time_limit = 0.5
    pushes = np.zeros(1)
    wear = types.SimpleNamespace(total=0.0)

    def reset(self, sim):
        sim.qpos[:, :2] += sim.rng.uniform(-0.05, 0.05, 2)
        sim.body("box").mass *= 1.1

    def act(self, sim, action):
        self.pushes += 0.001
        self.wear.total += 0.001
        sim.ctrl += action * (self.pushes + self.wear.total)
        sim.mocap_pos[:, 0, 0] -= 0.004

    def observe(self, sim):
        return sim.qpos


def test_a_contact_scene_run_as_a_b_a_gives_a_twice():
    task = Pile()
    a, b, a_again = (digests(evaluate("random", task, episodes=6, batch=2, seed=seed)) for seed in (0, 1, 0))
    assert a == a_again
    assert not set(a) & set(b)
    assert a == digests(evaluate("random", task, episodes=6, batch=6))


class StepCount:
    def reset(self):
        self.count = 0

    def __call__(self, observation):
        self.count += 1
        return np.full((*observation.shape[:-1], 1), (self.count - 1) / 100)


class BufferedStepCount(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.zeros(1))

    def forward(self, observation):
        self.count += 1
        return (self.count - 1).expand(len(observation), 1) / 100


@pytest.mark.parametrize(
    "policy",
    [StepCount(), functools.partial(StepCount().__call__), BufferedStepCount(), PerEpisode(lambda task: StepCount())],
)
def test_a_policy_that_counts_its_steps_starts_every_episode_at_0(policy):
    rows = evaluate(policy, GymTask(Counter), episodes=7, batch=3).episodes
    assert [row.total_reward for row in rows] == pytest.approx([0.00 + 0.01 + 0.02 + 0.03 + 0.04] * 7)


class EndsAtThree(Counter):
    def outcome(self, action):
        return float(action[0]), False, self.t == (10 if self.episode_seed == 3 else 3), {}


def test_no_queued_action_reaches_another_episode():
    def chunks(observation):
        """Sixteen actions, each of which spells out its episode and its step."""
        seed, step = observation[:, :1], observation[:, 1:]
        return (seed / 100 + (step + np.arange(16)) / 1000 + np.where(np.arange(16) < 8, 0, 0.5))[:, :, None]

    rows = evaluate(Checkpoint(chunks, chunk=8), GymTask(EndsAtThree), episodes=6, batch=2).episodes
    expected = [sum(seed / 100 + step / 1000 for step in range(10 if seed == 3 else 3)) for seed in range(6)]
    assert [row.total_reward for row in rows] == pytest.approx(expected)


def test_a_row_that_has_ended_shows_its_last_observation_at_a_fixed_width():
    seen = []

    def policy(observation):
        seen.append(observation.copy())
        observation[:] = np.nan
        return np.zeros((4, 1))

    evaluate(policy, GymTask(EndsAtThree), episodes=4, batch=4, spot_check=False)
    assert seen[-1].tolist() == [[0, 3], [1, 3], [2, 3], [3, 9]]
