"""robosuite against plain loops: tox -e robosuite."""

import gc

import numpy as np
import pytest
from recipes import outcomes, recipe
from toys import survives

from pytest_policyeval import GymTask, PolicyEvalError, evaluate
from pytest_policyeval.cli.main import main

robosuite = pytest.importorskip("robosuite")

from robosuite.utils.placement_samplers import UniformRandomSampler  # noqa: E402
from robosuite.wrappers import GymWrapper  # noqa: E402

LIFTER = """
import numpy as np

def act(observation):
    to_cube = observation["cube_pos"] - observation["robot0_eef_pos"]
    opening = observation["robot0_gripper_qpos"][:, :1]
    beside = np.linalg.norm(to_cube[:, :2], axis=1, keepdims=True) > 0.012
    around = np.linalg.norm(to_cube, axis=1, keepdims=True) < 0.02
    held = around & (opening < 0.026)
    move = np.where(held, [0, 0, 1.0] * (observation["cube_pos"][:, 2:] < 1), 20 * (to_cube + beside * [0, 0, 0.05]))
    return np.hstack([np.clip(move, -1, 1), 0 * move, np.where(around, 1, -1)])
"""


def lift(**keywords):
    usual = {"horizon": 4, "use_camera_obs": False, "has_offscreen_renderer": False, "reward_shaping": True}
    return robosuite.make("Lift", robots="Panda", **(usual | keywords))


def reseeded(env, seed):
    env.rng.bit_generator.state = np.random.default_rng(seed).bit_generator.state
    return env


def play(env, act):
    observation, steps, total, done = env.reset(), 0, 0.0, False
    while not done:
        observation, reward, done, _ = env.step(act({name: value[None] for name, value in observation.items()})[0])
        steps, total = steps + 1, total + reward
    return bool(env._check_success()), steps, total


def down(observation):
    return np.tile([0, 0, -1.0, 0, 0, 0, 0], (len(observation["cube_pos"]), 1))


def test_the_recipe_equals_a_plain_loop(project):
    project.write("test_lift.py", recipe("robosuite"))
    project.write("lifter.py", LIFTER)
    assert project.run("--policy=lifter:act", "--episodes=5", "--policy-batch=2", "--policy-record=1").code == 0
    scope = {}
    exec(LIFTER, scope)
    env = lift(horizon=100, reward_shaping=False)
    expected = [play(reseeded(env, seed), scope["act"]) for seed in range(5)]
    assert outcomes(project.rows()) == expected
    assert any(success for success, _, _ in expected)
    evaluation = project.evaluation()
    assert (evaluation["notices"], evaluation["tested"]["dt"]) == ([], 0.05)
    assert "mp4" in evaluation["recordings"][0]["files"]


def test_seed_argument_gives_both_checkpoints_the_constructors_cube():
    task = GymTask(lambda seed: lift(hard_reset=False, seed=seed), seed_argument="seed")
    result = evaluate(down, task, compare="noop", episodes=2, rules=survives)
    assert [row.total_reward for row in result.episodes] == [
        play(lift(hard_reset=False, seed=seed), down)[2] for seed in range(2)
    ]
    assert result.compare().paired
    assert len({row.model for row in result.episodes}) == 2


@pytest.mark.filterwarnings("ignore:Given the same seed")
def test_cubes_of_different_sizes_are_not_paired():
    task = GymTask(lambda: lift(hard_reset=False))
    with pytest.warns(UserWarning, match="not paired.*seed_argument"):
        result = evaluate(down, task, compare="noop", episodes=2, rules=survives)
    assert not result.compare().paired


def test_reuse_of_such_cubes_is_refused():
    with pytest.raises(PolicyEvalError, match="draws something as it is built"):
        evaluate("noop", GymTask(lambda: lift(hard_reset=False), reuse=True), episodes=3)


@pytest.mark.filterwarnings("error")
def test_the_users_own_sampler_is_seeded():
    def make():
        sampler = UniformRandomSampler("cube", x_range=(-0.1, 0.1), y_range=(-0.1, 0.1), reference_pos=(0, 0, 0.8))
        return lift(placement_initializer=sampler, hard_reset=False, seed=0)

    result = evaluate(down, GymTask(make, reuse=True), compare="noop", episodes=3, batch=2)
    assert [row.start for row in result.episodes] == [row.start for row in result.baseline.episodes]
    assert len({row.start for row in result.episodes}) == 3


def test_the_gym_wrapper_is_seeded_and_its_horizon_is_the_time_limit():
    task = GymTask(lambda: GymWrapper(lift()), reuse=True)
    result = evaluate(lambda seen: down({"cube_pos": seen}), task, episodes=2, batch=1)
    env = lift()
    expected = [(play(reseeded(env, seed), down)[2], "time limit") for seed in range(2)]
    assert [(row.total_reward, row.ending) for row in result.episodes] == expected


def test_each_rows_camera_shows_its_own_episode():
    def make():
        return lift(horizon=2, use_camera_obs=True, has_offscreen_renderer=True, camera_heights=48, camera_widths=48)

    seen, expected = [], []
    policy = lambda observation: seen.append(observation["agentview_image"]) or down(observation)  # noqa: E731
    evaluate(policy, GymTask(make, reuse=True), episodes=4, batch=2, spot_check=False)
    gc.collect()
    env = make()
    for seed in range(4):
        play(reseeded(env, seed), lambda each: expected.append(each["agentview_image"][0]) or down(each))
    by_episode = [seen[2 * (number // 2) + step][number % 2] for number in range(4) for step in range(2)]
    assert np.array_equal(by_episode, expected)


def test_init_writes_a_test_that_runs(project):
    assert main(["init", str(project.path), "--env=robosuite/Door"]) == 0
    assert project.run("--episodes=1").code == 0
    assert [(row["evaluation"], row["steps"]) for row in project.rows()] == [("Door", "200")]
