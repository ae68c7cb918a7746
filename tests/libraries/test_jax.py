"""Policies written in JAX, on every kind of task: tox -e playground."""

import subprocess
import sys
from functools import partial

import gymnasium
import numpy as np
import pytest
import scipy.stats
from recipes import recipe
from toys import RULE, Counter, Slider

from pytest_policyeval import Checkpoint, GymTask, PerEpisode, PolicyEvalError, TensorTask, evaluate, load_policy

jax = pytest.importorskip("jax")
jnp = jax.numpy

RECIPE = recipe("JAX policies")

# Each task's return depends on every action, and on nothing but the episode's seed besides.
TASKS = {
    "MuJoCo": Slider,
    "Gymnasium": lambda: GymTask(Counter),
    "vector": lambda: TensorTask(lambda num_envs, seed, device: gymnasium.vector.SyncVectorEnv([Counter] * num_envs)),
}


def draw(key, scale=1.0):
    return scale * jax.random.uniform(key, (1,), minval=-1)


def noise(observation, keys):
    return jax.vmap(draw)(keys)


def scaled_noise(scale, observation, *, keys=None):
    return jax.vmap(partial(draw, scale=scale))(keys)


class Noise:
    def act(self, observation, keys):
        return noise(observation, keys)

    __call__ = act


def returns(policy, task=None, **options):
    evaluation = evaluate(policy, task or GymTask(Counter), **{"episodes": 6, **options})
    return [row.total_reward for row in evaluation.episodes]


def draws(seeds, steps):
    """The actions of `noise`, by step and row."""
    policy = load_policy(noise, Slider())
    policy.reset(seeds)
    return np.array([policy(np.zeros((len(seeds), 2)))[:, 0] for _ in range(steps)])


@pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)
def test_an_episode_has_the_same_keys_in_any_row_of_any_batch(task):
    alone = returns(noise, task(), batch=1)
    assert len(set(alone)) == 6
    assert returns(noise, task(), batch=4) == alone
    assert returns(noise, task(), batch=6) == alone


@pytest.mark.parametrize(
    "policy",
    [
        pytest.param(jax.jit(noise), id="jit"),
        pytest.param(jax.vmap(lambda observation, keys: draw(keys)), id="vmap"),
        pytest.param(partial(jax.jit(scaled_noise), 1.0), id="partial of jit"),
        pytest.param(jax.jit(partial(scaled_noise, 1.0)), id="jit of partial"),
        pytest.param(jax.tree_util.Partial(scaled_noise, 1.0), id="JAX's partial"),
        pytest.param(Noise(), id="object"),
        pytest.param(Noise().act, id="method"),
        pytest.param(PerEpisode(lambda task: lambda observation, keys: draw(keys)), id="one key for PerEpisode"),
    ],
)
def test_keys_reach_every_form_of_policy(policy):
    expected = draws(range(6), 5).sum(axis=0)
    assert returns(policy, batch=4) == pytest.approx(expected, abs=1e-6)


def test_draws_are_uniform_and_independent_of_other_steps_other_rows_and_the_bare_seed():
    drawn = draws(range(2000), 3)
    from_bare_seed = jax.vmap(draw)(jax.vmap(jax.random.key)(jnp.arange(2000)))[:, 0]
    assert scipy.stats.kstest(drawn.ravel(), scipy.stats.uniform(-1, 2).cdf).pvalue > 0.001
    pairs = [(drawn[0], drawn[1]), (drawn[0, 1:], drawn[0, :-1]), (drawn[0, 1:], drawn[1, :-1])]
    for first, second in [*pairs, (drawn[0], from_bare_seed)]:
        assert scipy.stats.spearmanr(first, second).pvalue > 0.001


def test_another_default_generator_changes_no_key():
    expected = draws([3, 4], 2)
    with jax.default_prng_impl("rbg"):
        np.testing.assert_array_equal(draws([3, 4], 2), expected)


def test_an_adversary_has_keys_of_its_own():
    class Pushed(Counter):
        push = 0.0

        def outcome(self, action):
            return super().outcome(action + self.push)

    sent = {}

    def disturb(env, action):
        sent[env.unwrapped.episode_seed, env.unwrapped.t] = action[0]
        env.unwrapped.push = float(action[0])

    evaluate(
        noise, GymTask(Pushed, disturb=disturb, margins=lambda *_: 1.0), adversary=noise, episodes=4, spot_check=False
    )
    assert len(set(sent.values())) == 20
    assert not set(sent.values()) & set(draws(range(4), 5).ravel())


def test_the_recipe_runs():
    names = {}
    exec(RECIPE, names)
    assert returns(names["policy"], Slider(), batch=2) == pytest.approx(returns(names["policy"], Slider(), batch=6))


def test_jax_is_not_imported_for_any_other_policy():
    script = """
import sys
from pytest_policyeval import evaluate
evaluate(lambda observation: observation[:, 2] > 0, "CartPole-v1", episodes=2)
assert "jax" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_chunk_takes_one_key():
    def chunks(observation, keys):
        return jnp.repeat(noise(observation, keys)[:, None], 3, axis=1)

    first, second = draws(range(6), 2)
    assert returns(Checkpoint(chunks, chunk=3)) == pytest.approx(3 * first + 2 * second, abs=1e-6)


def test_a_keys_parameter_with_a_value_is_left_alone():
    def policy(observation, keys):
        return np.full((len(observation), 1), len(keys) / 10)

    assert returns(partial(policy, keys=["arm", "hand"])) == pytest.approx([1.0] * 6)


def test_sampling_is_chosen_by_the_deterministic_keyword():
    @partial(jax.jit, static_argnames="deterministic")
    def policy(observation, keys, deterministic):
        return noise(observation, keys) * (not deterministic)

    assert returns(policy) == [0] * 6
    assert returns(policy, actions="sampled") == returns(noise)


@pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_jax_arrays_are_actions(task, dtype):
    expected = returns(lambda observation: np.full((len(observation), 1), 0.5, np.float32), task())
    assert returns(lambda observation: jnp.full((len(observation), 1), 0.5, dtype), task()) == expected


class Recurrent:
    def __init__(self):
        self.carry = jnp.zeros(())

    def act(self, observation):
        self.carry += 0.01
        return jnp.full((len(observation), 1), self.carry)


def test_an_inner_object_whose_jax_state_changes_is_reset():
    class WithReset(Recurrent):
        def reset(self):
            self.carry = jnp.zeros(())

    agent = WithReset()
    assert returns(lambda observation: agent.act(observation), batch=2) == pytest.approx([0.15] * 6)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (Recurrent().act, "keeps state from one batch to the next"),
        (lambda observation, keys: noise(observation, keys) * jnp.tanh(observation.mean() / 9), "mixes the rows"),
    ],
    ids=["batches", "rows"],
)
def test_the_spot_check_proves_a_leak(policy, message):
    with pytest.raises(PolicyEvalError, match=message):
        returns(policy)


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_a_key_that_the_policy_keeps_is_a_notice(make_key):
    class OwnKey:
        key = make_key(0)

        def __call__(self, observation):
            self.key, key = jax.random.split(self.key)
            return jax.random.uniform(key, (len(observation), 1))

    with pytest.warns(UserWarning, match="a random generator that is not seeded"):
        returns(OwnKey())


AGENT = """
    import os

    import jax

    GAIN = jax.numpy.array(float(os.environ["GAIN"]))
    UNUSED_KEY = jax.random.key(0)

    @jax.jit
    def policy(observation, keys):
        return GAIN * jax.vmap(lambda key: jax.random.uniform(key, (1,), minval=-1))(keys)

    def twin(observation, keys, unused=UNUSED_KEY):
        return policy(observation, keys)
"""
SIDES = ("--policy=agent:policy", "--compare=agent:twin", "--episodes=8", "--policy-batch=4")


def test_both_sides_all_workers_and_recordings_get_the_same_keys(project):
    project.write("test_it.py", RULE)
    project.write("agent.py", AGENT)
    assert project.run(*SIDES, "--policy-record=1", GAIN="1").code == 0
    rows = project.rows()
    sides = [[row["total_reward"] for row in rows if row["role"] == role] for role in ("policy", "baseline")]
    assert sides[0] == sides[1]
    evaluation = project.evaluation()
    assert [notice["kind"] for notice in evaluation["notices"]] == ["same checkpoint"]
    assert [check["why_not"] for check in evaluation["result"]["spot_checks"]] == [None] * 4
    assert list(project.results.rglob("*.mcap"))
    assert project.run(*SIDES, "-n2", GAIN="1").code == 0
    assert [row["total_reward"] for row in project.rows()] == [row["total_reward"] for row in rows]
    assert project.run(SIDES[0], "--policy-verify", GAIN="1").code == 0


def test_the_cache_sees_inside_a_compiled_function(project):
    def cached_episodes(gain):
        assert project.run(*SIDES, "--policy-cache=cache", "--policy-spot-check=off", GAIN=gain).code == 0
        return [project.evaluation()[side]["cost"]["cached_episodes"] for side in ("result", "baseline")]

    project.write("test_it.py", RULE)
    # The variable's name is hidden, so that only the array's value can tell the runs apart.
    project.write("agent.py", AGENT.replace('os.environ["GAIN"]', 'os.environ["niag"[::-1].upper()]'))
    assert cached_episodes("1") == [0, 0]
    assert cached_episodes("1") == [8, 8]
    assert cached_episodes("0.5") == [0, 0]


def test_observe_act_and_the_policy_each_have_their_own_keys():
    seen = []

    def note(values, keys):
        seen.append(tuple(jax.random.key_data(keys)[0].tolist()))
        return values[:, :1] * 0

    evaluate(Checkpoint(note, observe=note, act=note), GymTask(Counter), episodes=1, spot_check=False)
    # `observe` sees the first step twice, once for a value function.
    assert len(set(seen)) == 3 * 5
