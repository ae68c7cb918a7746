"""examples/metaworld against Meta-World itself: tox -e metaworld."""

import shutil

import pytest
from harness import ROOT

experts = pytest.importorskip("metaworld.policies").ENV_POLICY_MAP
gymnasium = pytest.importorskip("gymnasium")

RECIPE = ROOT / "examples" / "metaworld" / "test_metaworld.py"
NAMES = ["reach-v3", "pick-place-v3", "door-open-v3"]


def run_recipe(project, *arguments):
    shutil.copy(RECIPE, project.path)
    code = project.run(RECIPE.name, *arguments).code
    assert not list(project.path.rglob("MUJOCO_LOG.TXT"))
    return code


def plain_loop(name, seed):
    """Success, steps and return, with the seed given in Meta-World's own way and the actions left unclipped."""
    expert = experts[name]()
    with gymnasium.make("Meta-World/goal_observable", env_name=name, seed=seed, disable_env_checker=True) as env:
        observation, _ = env.reset()
        steps, total, over = 0, 0.0, False
        while not over:
            observation, reward, terminated, truncated, info = env.step(expert.get_action(observation))
            steps, total, over = steps + 1, total + float(reward), info["success"] or terminated or truncated
    return bool(info["success"]), steps, total


def test_the_recipe_is_short():
    assert len(RECIPE.read_text().splitlines()) <= 25


@pytest.mark.filterwarnings("ignore:Constant.s. may be too high")
def test_episodes_are_distinct_and_equal_a_plain_loop(project):
    assert run_recipe(project) == 0
    rows = project.rows()
    found = {
        (row["evaluation"], int(row["seed"])): (row["success"] == "true", int(row["steps"]), float(row["total_reward"]))
        for row in rows
    }
    assert found == {(name, seed): plain_loop(name, seed) for name in NAMES for seed in range(20)}
    # Within each task: reach and pick-place draw the same layout from the same seed.
    assert len({(row["evaluation"], row["start"]) for row in rows}) == len(rows) == 60
    # The experts' actions are clipped, and Meta-World would have clipped them itself.
    for evaluation in project.report()["evaluations"]:
        assert evaluation["notices"] == []
        assert [check["why_not"] for check in evaluation["result"]["spot_checks"]] == [None] * 4


def test_noop_is_worse_from_the_same_starts_with_any_workers(project):
    # Two batches for each task and side, so that the workers have some to share.
    arguments = ("--compare=noop", "--episodes=8")
    assert run_recipe(project, *arguments) == 0
    evaluations = project.report()["evaluations"]
    assert {each["name"]: each["comparison"]["verdict"] for each in evaluations} == dict.fromkeys(NAMES, "better")
    assert [each["baseline"]["succeeded"] for each in evaluations] == [0, 0, 0]
    starts = {role: [row["start"] for row in project.rows() if row["role"] == role] for role in ("policy", "baseline")}
    assert starts["policy"] == starts["baseline"]

    serial = project.csv_bytes()
    shutil.rmtree(project.results)
    assert run_recipe(project, *arguments, "-n", 2) == 0
    assert project.csv_bytes() == serial
