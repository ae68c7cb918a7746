"""examples/fetch against Gymnasium-Robotics itself: tox -e fetch."""

import runpy
import shutil

import pytest
from harness import ROOT

pytest.importorskip("gymnasium_robotics")
gymnasium = pytest.importorskip("gymnasium")

RECIPE = ROOT / "examples" / "fetch" / "test_fetch.py"


def run_recipe(project, *arguments):
    shutil.copy(RECIPE, project.path)
    code = project.run(RECIPE.name, *arguments).code
    assert not list(project.path.rglob("MUJOCO_LOG.TXT"))
    return code


def plain_loop(policy, seed):
    """Success, steps and return in a new environment."""
    with gymnasium.make("FetchPickAndPlace-v4") as env:
        observation, _ = env.reset(seed=seed)
        steps, total, over = 0, 0.0, False
        while not over:
            (action,) = policy({key: value[None] for key, value in observation.items()})
            observation, reward, terminated, truncated, info = env.step(action)
            steps, total, over = steps + 1, total + float(reward), terminated or truncated
    return bool(info["is_success"]), steps, total


def test_the_recipe_is_short():
    assert len(RECIPE.read_text().splitlines()) <= 25


def test_episodes_are_distinct_and_equal_a_plain_loop(project):
    assert run_recipe(project) == 0
    rows = project.rows()
    found = {
        int(row["seed"]): (row["success"] == "true", int(row["steps"]), float(row["total_reward"])) for row in rows
    }
    policy = runpy.run_path(str(RECIPE))["pick_and_place"]
    assert found == {seed: plain_loop(policy, seed) for seed in range(100)}
    assert len({row["start"] for row in rows}) == len(rows) == 100


def test_noop_is_worse_from_the_same_starts_with_any_workers(project):
    arguments = ("--compare=noop", "--episodes=20")
    assert run_recipe(project, *arguments) == 0
    assert project.evaluation()["comparison"]["verdict"] == "better"
    # Now and then the goal is drawn where the block already lies.
    assert project.evaluation()["baseline"]["rate"] <= 0.2
    starts = {role: [row["start"] for row in project.rows() if row["role"] == role] for role in ("policy", "baseline")}
    assert starts["policy"] == starts["baseline"]

    serial = project.csv_bytes()
    shutil.rmtree(project.results)
    assert run_recipe(project, *arguments, "-n", 2) == 0
    assert project.csv_bytes() == serial
