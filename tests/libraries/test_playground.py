"""MuJoCo Playground and Brax, against plain loops over them: tox -e playground.

Playground downloads its robots, so only its dm_control_suite is used.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
import torch
from recipes import recipe

from pytest_policyeval import GateFailed, PolicyEvalError, TensorTask, evaluate
from pytest_policyeval.cli.main import main

pytest.importorskip("mujoco_playground")

import jax
import jax.numpy as jnp
from brax import envs
from brax.training.acme import running_statistics
from brax.training.agents.ppo import networks, train
from ml_collections import config_dict
from mujoco_playground import MjxEnv, State, registry, wrapper

RECIPE = recipe("MuJoCo Playground")

pytestmark = pytest.mark.filterwarnings("ignore:Brax System")


def plain_loop(env, act, seeds, length):
    """Yield each episode's states after each step. It runs alone, with no wrapper and no vmap."""
    reset, step = jax.jit(env.reset), jax.jit(env.step)
    for seed in seeds:
        state, states = reset(jax.random.PRNGKey(seed)), []
        while not state.done and len(states) < length:
            state = step(state, act(state.obs))
            states.append(state)
        yield states


def total_reward(states):
    return sum(float(state.reward) for state in states)


def test_the_recipe_gives_the_episodes_of_a_plain_loop(project):
    env = registry.load("CartpoleBalance", config_overrides={"impl": "jax"})
    sizes = {"num_envs": 4, "batch_size": 4, "num_minibatches": 1, "unroll_length": 8, "num_updates_per_batch": 1}
    make_policy, parameters, _ = train.train(
        env,
        num_timesteps=128,
        episode_length=60,
        normalize_observations=True,
        run_evals=False,
        wrap_env_fn=wrapper.wrap_for_brax_training,
        save_checkpoint_path=str(project.path / "run"),
        **sizes,
    )
    trained = jax.jit(make_policy(parameters, deterministic=True))
    longer = list(plain_loop(env, lambda seen: trained(seen, jax.random.PRNGKey(0))[0], range(12), 200))
    # A barely trained policy soon drops the pole. The episodes end when it has in about half of them.
    drops = [next(step for step, state in enumerate(states) if abs(state.data.qpos[1]) >= 0.2) for states in longer]
    length = sorted(drops)[6]
    overrides = {"impl": "jax", "episode_length": length}
    expected = [states[:length] for states in longer]
    upright = [all(abs(state.data.qpos[1]) < 0.2 for state in states) for states in expected]
    assert 0 < sum(upright) < 12

    project.write("test_it.py", RECIPE.replace('"CartpoleBalance"', f'"CartpoleBalance", config_overrides={overrides}'))
    arguments = ("--policy=run/000000000128", "--episodes=12", "--policy-batch=5", "--policy-cache=cache")
    assert project.run(*arguments).code == 0
    rows = project.rows()
    assert [int(row["steps"]) for row in rows] == [length] * 12
    assert [float(row["total_reward"]) for row in rows] == pytest.approx(list(map(total_reward, expected)), rel=1e-4)
    assert [row["success"] == "true" for row in rows] == upright
    assert project.evaluation()["notices"] == []
    first = project.csv_bytes()
    assert project.run(*arguments).code == 0
    assert project.evaluation()["result"]["cost"]["cached_episodes"] == 12
    assert project.csv_bytes() == first


def push_under_the_pole(observation):
    return 0.5 * observation[..., 2:3]


def test_the_default_warp_physics_gives_the_episodes_of_a_plain_loop():
    def make(num_envs, seed, device):
        return registry.load("CartpoleBalance", config_overrides={"episode_length": 30})

    expected = plain_loop(make(1, 0, "cpu"), push_under_the_pole, range(4), 30)
    rows = evaluate(push_under_the_pole, TensorTask(make), episodes=4, batch=2).episodes
    assert [row.total_reward for row in rows] == pytest.approx(list(map(total_reward, expected)), rel=1e-5)


def test_too_little_room_for_warps_constraints_stops_the_run():
    task = TensorTask(lambda *_: registry.load("CartpoleBalance", config_overrides={"njmax": 0}), max_steps=200)
    with pytest.raises(PolicyEvalError, match="njmax is too small"):
        # The cart meets the end of its rail.
        evaluate(lambda observation: np.ones((2, 1)), task, episodes=2, batch=2)


def test_a_wrapped_brax_environment_gives_the_episodes_of_a_plain_loop():
    def lean(observation):
        return 0.02 * observation[..., 1:2]

    def make(num_envs, seed, device):
        # Brax's other backends read a field that MuJoCo 4.2 no longer has.
        return envs.create("inverted_pendulum", episode_length=40, batch_size=num_envs, backend="mjx")

    expected = list(plain_loop(envs.get_environment("inverted_pendulum", backend="mjx"), lean, range(6), 40))
    rows = evaluate(lean, TensorTask(make), episodes=6, batch=4).episodes
    assert [row.steps for row in rows] == list(map(len, expected))
    assert [row.total_reward for row in rows] == list(map(total_reward, expected))
    assert [row.ending == "terminated" for row in rows] == [bool(states[-1].done) for states in expected]
    assert len({row.steps for row in rows}) > 1


class Joints(NamedTuple):
    qpos: jax.Array
    qvel: jax.Array


class Walk(MjxEnv):
    """Starts between 0 and 1, moves by its action, and falls beyond 5. Each step's reward is 1."""

    action_size, xml_path, mj_model, mjx_model = 1, "", None, None
    traces = 0

    def __init__(self, speed=1.0, **config):
        defaults = {"ctrl_dt": 0.1, "sim_dt": 0.1, "episode_length": 8, "action_repeat": 1}
        super().__init__(config_dict.create(**defaults | config))
        self.speed = speed

    def reset(self, rng):
        return self.state(Joints(jax.random.uniform(rng, (1,)), jnp.zeros(1)), reward=0.0, info={})

    def step(self, state, action):
        Walk.traces += 1
        return self.state(Joints(state.data.qpos + self.speed * action, action), reward=1.0, info=state.info)

    def state(self, data, reward, info):
        # As in Playground's own, a NaN ends the episode and need not show in the observation.
        fell = (data.qpos[0] > 5).astype(float)
        done = jnp.maximum(fell, jnp.isnan(data.qpos[0]))
        position = jnp.nan_to_num(data.qpos)
        observation = {"privileged_state": -position, "state": position}
        return State(data, observation, jnp.array(reward), done, {"x": position[0], "termination/fell": fell}, info)


def start(seed):
    return float(jax.random.uniform(jax.random.PRNGKey(seed), (1,))[0])


def walk(make=Walk, step=1.0, rule=None, **task_options):
    def policy(observation):
        return np.full((len(observation["state"]), 1), step)

    task = TensorTask(lambda *_: make(), **task_options)
    return evaluate(policy, task, rules=rule or (), episodes=5, batch=2).episodes


def for_training(**options):
    return lambda: wrapper.wrap_for_brax_training(Walk(), **options)


@pytest.mark.parametrize("make", [Walk, for_training(), for_training(full_reset=True)], ids=["bare", "wrapped", "full"])
def test_signals_and_endings_show_the_last_state_of_each_rows_own_seed(make):
    seen = {}

    def rule(episode):
        seen[episode.seed] = [episode.final[name] for name in ("x", "measured", "observed")]

    rows = walk(
        make,
        rule=rule,
        measure=lambda state: {"measured": state.data.qpos[:, 0]},
        signals=lambda observation, info: {"observed": observation["state"][:, 0]},
    )
    assert [(row.steps, row.ending) for row in rows] == [(5, "fell")] * 5
    assert seen == {seed: pytest.approx([start(seed) + 5] * 3) for seed in range(5)}


@pytest.mark.parametrize(
    ("make", "options", "steps", "reward"),
    [
        pytest.param(Walk, {}, 8, 8, id="config"),
        pytest.param(partial(Walk, action_repeat=2), {}, 4, 8, id="config's repeat"),
        pytest.param(for_training(episode_length=12, action_repeat=4), {}, 3, 12, id="wrapper"),
        pytest.param(partial(Walk, action_repeat=2), {"max_steps": 10}, 10, 20, id="max_steps"),
    ],
)
def test_the_time_limit_and_the_action_repeat(make, options, steps, reward):
    rows = walk(make, step=0.0, **options)
    assert {(row.steps, row.total_reward, row.ending) for row in rows} == {(steps, reward, "time limit")}


def test_a_fall_on_the_last_step_is_a_fall():
    assert {row.ending for row in walk(partial(Walk, episode_length=5))} == {"fell"}


def test_actions_are_not_clipped():
    assert {row.steps for row in walk(step=2.5)} == {2}


@pytest.mark.filterwarnings("ignore:.*simulation problem")
@pytest.mark.parametrize("speed", [np.nan, -1e12])
def test_diverged_physics_is_a_simulation_problem(speed):
    rows = walk(partial(Walk, speed))
    assert {row.ending for row in rows} == {"simulation problem"}


def test_equal_environments_are_compiled_once_and_others_anew():
    Walk.traces = 0
    walk()
    assert Walk.traces == 1

    def faster_with_the_seed(num_envs, seed, device):
        return Walk(speed=1.0 + seed)

    rows = evaluate(lambda _: np.ones((2, 1)), TensorTask(faster_with_the_seed), episodes=6, batch=2).episodes
    assert [row.steps for row in rows] == [5, 5, 2, 2, 1, 1]


def test_a_brax_network_reads_the_state_and_not_the_privileged_state():
    network = networks.make_ppo_networks({"state": (1,), "privileged_state": (1,)}, 1, running_statistics.normalize)
    statistics = running_statistics.init_state({"state": jnp.zeros(1), "privileged_state": jnp.zeros(1)})
    weights = network.policy_network.init(jax.random.PRNGKey(0))
    act = networks.make_inference_fn(network)((statistics, weights), deterministic=True)
    expected = plain_loop(Walk(), lambda seen: act({"state": seen["state"]}, None)[0], range(3), 8)
    ends = {}

    def rule(episode):
        ends[episode.seed] = episode.final["x"]

    evaluate(lambda observation: act(observation, None)[0], TensorTask(lambda *_: Walk()), rules=rule, episodes=3)
    assert list(ends.values()) == pytest.approx([float(states[-1].metrics["x"]) for states in expected])


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_an_export_is_given_the_state(tmp_path):
    torch.jit.script(torch.nn.Identity()).save(tmp_path / "policy.pt")
    expected = plain_loop(Walk(), lambda seen: seen["state"], range(3), 8)
    rows = evaluate(tmp_path / "policy.pt", TensorTask(lambda *_: Walk()), episodes=3).episodes
    assert [(row.steps, row.ending) for row in rows] == [(len(states), "fell") for states in expected]


def test_verify_accepts_keys_and_refuses_other_randomness():
    def keyed(observation, keys):
        return jax.vmap(lambda key: jax.random.uniform(key, (1,)))(keys)

    def unseeded(observation):
        return np.random.default_rng().random((2, 1))

    options = {"task": TensorTask(lambda *_: Walk()), "episodes": 4, "batch": 2, "verify": True, "spot_check": False}
    evaluate(keyed, **options)
    with pytest.raises(GateFailed, match="replay"):
        evaluate(unseeded, **options)


class Halved(wrapper.Wrapper):
    def step(self, state, action):
        return self.env.step(state, action / 2)


def test_a_wrapper_of_the_users_own_stays():
    rows = walk(lambda: wrapper.wrap_for_brax_training(Halved(Walk()), episode_length=20), step=2.0)
    assert {row.steps for row in rows} == {5}


def in_rsl_rls_wrapper():
    from mujoco_playground import wrapper_torch

    return wrapper_torch.RSLRLBraxWrapper(Walk(), 2, 0, 8, 1)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: Halved(for_training()()), {}, "cannot be taken off from under Halved"),
        (for_training(randomization_fn=lambda model: (model, None)), {}, "Leave out randomization_fn"),
        (in_rsl_rls_wrapper, {}, "Return the environment that you gave it"),
        (partial(envs.get_environment, "fast"), {}, "Give TensorTask a max_steps"),
        (Walk, {"disturb": lambda env, action: None}, "Leave out TensorTask's disturb"),
    ],
)
def test_what_cannot_run_faithfully_is_refused(make, options, message):
    with pytest.raises(PolicyEvalError, match=message):
        walk(make, **options)


def test_a_state_without_joints_says_that_divergence_is_not_checked():
    class NoJoints(Walk):
        def state(self, data, reward, info):
            return super().state(data, reward, info).replace(data=None)

        def step(self, state, action):
            return state

    with pytest.warns(UserWarning, match="diverged physics is not looked for"):
        walk(NoJoints)


def test_init_writes_a_test_that_runs(project):
    assert main(["init", str(project.path), "--env=playground/CartpoleBalance"]) == 0
    (test,) = project.path.glob("test_*.py")
    test.write_text(test.read_text().replace("TensorTask(make)", "TensorTask(make, max_steps=3)"))
    assert project.run("--episodes=2", "--policy-batch=2").code == 0
    assert [(row["evaluation"], row["steps"]) for row in project.rows()] == [("CartpoleBalance", "3")] * 2
