"""gym-aloha and gym-pusht against plain loops: tox -e aloha."""

import gymnasium
import numpy as np
import pytest
from recipes import outcomes, recipe

from pytest_policyeval import GymTask, evaluate
from pytest_policyeval.cli.main import main

pytest.importorskip("gym_pusht")
START_POSE = pytest.importorskip("gym_aloha.constants").START_ARM_POSE

ALOHA = "gym_aloha:gym_aloha/AlohaTransferCube-v0"
SMALL = {"obs_type": "pixels_agent_pos", "observation_width": 32, "observation_height": 24}
PUSHER = """
def act(observation):
    return observation[:, 2:4] + (256 - observation[:, 2:4]) / 10
"""


def test_the_recipe_equals_a_plain_loop_on_pusht(project):
    project.write("test_both.py", recipe("gym-aloha and gym-pusht"))
    project.write("pusher.py", PUSHER)
    assert project.run("-k", "pusht", "--policy=pusher:act", "--episodes=4", "--policy-record=1").code == 0
    scope, expected = {}, []
    exec(PUSHER, scope)
    for seed in range(4):
        env = gymnasium.make("gym_pusht/PushT-v0")
        (observation, _), steps, total, over = env.reset(seed=seed), 0, 0.0, False
        while not over:
            observation, reward, terminated, truncated, info = env.step(scope["act"](observation[None])[0])
            steps, total, over = steps + 1, total + reward, terminated or truncated
        expected.append((info["is_success"], steps, total))
    assert outcomes(project.rows()) == expected
    evaluation = project.evaluation()
    assert [notice["kind"] for notice in evaluation["notices"]] == ["state not checked"]
    # A step is ten of the physics, of 0.01 s each.
    assert evaluation["tested"]["dt"] == 0.1
    assert "mp4" in evaluation["recordings"][0]["files"]


@pytest.mark.filterwarnings("error::UserWarning")
def test_aloha_equals_a_plain_loop_whose_actions_are_beyond_its_bounds():
    hold = np.array([*START_POSE[:6], 1.0, *START_POSE[8:14], 1.0])
    assert hold.max() > 1

    def act(observation):
        return hold + observation["pixels"]["top"].mean(axis=(1, 2, 3))[:, None] / 2550

    final = []

    def rule(episode):
        final.append(episode.mj_data.qpos)
        episode.check("solved", episode.final["is_success"])

    result = evaluate(act, GymTask(ALOHA, env_kwargs=SMALL, max_steps=3), episodes=2, rules=rule)
    for seed, row in enumerate(result.episodes):
        env = gymnasium.make(ALOHA, disable_env_checker=True, **SMALL)
        (observation, _), total = env.reset(seed=seed), 0
        for _ in range(3):
            action = act({"pixels": {"top": observation["pixels"]["top"][None]}})[0]
            observation, reward, _, _, info = env.step(action)
            total += reward
        assert (row.success, row.total_reward, row.duration, row.clipped_steps) == (info["is_success"], total, 0.06, 0)
        assert np.array_equal(final[seed], env.unwrapped._env.physics.data.qpos)
        env.unwrapped._env.physics.free()


def test_aloha_that_diverges_is_a_simulation_problem():
    def blow_up(env, info):
        env._env.physics.data.qvel[:] = 1e20
        return {}

    with pytest.warns(UserWarning, match="simulation problem"):
        result = evaluate("noop", GymTask(ALOHA, env_kwargs=SMALL, max_steps=3, signals=blow_up), episodes=1)
    assert result.episodes[0].ending == "simulation problem"


def test_init_knows_the_ids_without_their_module(project):
    assert main(["init", str(project.path), "--env=gym_pusht/PushT-v0"]) == 0
    assert project.run("--episodes=2").code == 0
    assert [row["check:succeeded"] for row in project.rows()] == ["false"] * 2
    assert main(["init", "aloha", "--env=gym_aloha/AlohaInsertion-v0"]) == 0
