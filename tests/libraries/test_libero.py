"""The LIBERO recipe against a plain loop: tox -e libero. LIBERO downloads its assets the first time."""

import numpy as np
import pytest
from recipes import outcomes, recipe

from pytest_policyeval.cli.main import main

benchmark = pytest.importorskip("libero.libero.benchmark")

from libero.libero.envs import OffScreenRenderEnv  # noqa: E402

# Its actions depend on both cameras and on the instruction, so the last state does too.
POLICY = """
import numpy as np

def act(observation):
    actions = np.zeros((len(observation["task"]), 7))
    actions[:, 0] = observation["agentview_image"].mean(axis=(1, 2, 3)) / 255
    actions[:, 1] = observation["robot0_eye_in_hand_image"].mean(axis=(1, 2, 3)) / 255
    actions[:, 2] = [-len(text) / 200 for text in observation["task"]]
    return actions
"""
FINAL_STATE = """
    episode.metric("positions", float(episode.mj_data.qpos.sum()))
"""


def plain_loop(suite, index, number):
    scope = {}
    exec(POLICY, scope)
    env = OffScreenRenderEnv(bddl_file_name=suite.get_task_bddl_file_path(index), camera_heights=32, camera_widths=32)
    env.seed(number)
    env.reset()
    env.set_init_state(suite.get_task_init_states(index)[number])
    for _ in range(10):
        observation, *_ = env.step([0, 0, 0, 0, 0, 0, -1])
    total = 0.0
    for _ in range(4):
        batch = {name: np.array([value]) for name, value in observation.items()}
        observation, reward, done, _ = env.step(scope["act"](batch | {"task": [env.language_instruction]})[0])
        total += reward
    positions = float(env.sim.data.qpos.sum())
    env.close()
    return (bool(done), 4, total), positions


def test_the_recipe_equals_a_plain_loop(project):
    smaller = [
        ("camera_heights=256, camera_widths=256", "camera_heights=32, camera_widths=32"),
        ("max_steps=220", "max_steps=4"),
        ("get_task_names()", "get_task_names()[:2]"),
        ("get_task_init_states(index)", "get_task_init_states(index)[:3]"),
    ]
    (project.path / "test_libero.py").write_text(recipe("LIBERO", *smaller) + FINAL_STATE)
    project.write("looker.py", POLICY)
    assert project.start("--policy=looker:act", "--policy-batch=2").wait(900).code == 0
    suite = benchmark.get_benchmark_dict()["libero_spatial"]()
    expected = [plain_loop(suite, index, number) for index in range(2) for number in range(3)]
    rows = project.rows()
    assert list(zip(outcomes(rows), [float(row["metric:positions"]) for row in rows], strict=True)) == expected
    assert [each["notices"] for each in project.report()["evaluations"]] == [[], []]


def test_init_writes_a_test_of_every_task_and_start(project):
    assert main(["init", str(project.path), "--env=libero/libero_goal"]) == 0
    run = project.run("--collect-only", "-q")
    assert (run.code, run.output.count("::test_succeeds[")) == (0, 10 * 50)
