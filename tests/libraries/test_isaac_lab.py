"""TensorTask against Isaac Lab itself, on its Newton engine and without Isaac Sim: tox -e isaac-lab.

Isaac Lab downloads its robots, so these tests give it a cartpole and a ground plane of their own.
"""

import os
import shutil
import subprocess
import sys
from contextlib import closing
from functools import partial
from importlib import import_module
from pathlib import Path

import pytest
import torch
from recipes import recipe

from pytest_policyeval import PolicyEvalError, TensorTask, evaluate
from pytest_policyeval.cli.main import main

pytest.importorskip("isaaclab")
gymnasium = pytest.importorskip("gymnasium")

pytestmark = pytest.mark.filterwarnings("ignore:Isaac Lab shows the positions", "ignore:.*torch.jit.*")

MANAGED = "Isaac-Cartpole"
DIRECT = "Isaac-Cartpole-Direct"
ROWS = 6
ASSETS = {
    "cartpole.usda": "Robots/Classic/Cartpole/cartpole.usd",
    "ground.usda": "Environments/Grid/default_ground_plane_checker_v1/default_ground_plane.usda",
}


@pytest.fixture(scope="module", autouse=True)
def local_assets(tmp_path_factory):
    root = tmp_path_factory.mktemp("assets")
    for name, place in ASSETS.items():
        path = root / "Isaac" / "IsaacLab" / place
        path.parent.mkdir(parents=True)
        shutil.copy(Path(__file__).with_name("isaac_lab_assets") / name, path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ISAACSIM_ASSET_ROOT", str(root))
        patch.setenv("WANDB_MODE", "disabled")
        # Isaac Lab reads the variable as this module is imported.
        assert str(root) == import_module("isaaclab.utils.assets").NUCLEUS_ASSET_ROOT_DIR
        yield


@pytest.fixture(scope="module")
def run(tmp_path_factory, local_assets):
    """The folder of a run of two iterations."""
    folder = tmp_path_factory.mktemp("training")
    options = f"--rl_library rsl_rl --task {MANAGED} --num_envs 4 --max_iterations 2 --device cpu --logger tensorboard"
    command = [sys.executable, "-m", "isaaclab", "train", *options.split(), "agent.device=cpu"]
    subprocess.run(command, cwd=folder, env=os.environ, check=True)
    (found,) = folder.glob("logs/rsl_rl/*/*")
    return found


@pytest.fixture(autouse=True)
def one_thread():
    """A second thread changes the last bits of a plain loop's sums."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def cartpole(num_envs, seed, device, *, task=MANAGED, wrapper="make", clip=None, final_obs=False):
    """A track so short that some rows leave it in their 30 steps."""
    cfg = import_module("isaaclab_tasks.utils").parse_env_cfg(task, device=device, num_envs=num_envs)
    cfg.seed, cfg.episode_length_s, cfg.compute_final_obs = seed, 0.5, final_obs
    if task == MANAGED:
        cfg.terminations.cart_out_of_bounds.params["bounds"] = (-1.1, 1.1)
    else:
        cfg.max_cart_pos = 1.1
    env = gymnasium.make(task, cfg=cfg)
    if wrapper == "rsl_rl":
        return import_module("isaaclab_rl.rsl_rl").RslRlVecEnvWrapper(env, clip)
    if wrapper is None:
        return env.unwrapped
    return env


def trained_runner(checkpoint):
    """The runner as Isaac Lab's `play` loads it."""
    rsl_rl = import_module("isaaclab_rl.rsl_rl")
    agent = import_module("isaaclab_tasks.utils").load_cfg_from_registry(MANAGED, "rsl_rl_cfg_entry_point")
    agent = rsl_rl.handle_deprecated_rsl_rl_cfg(agent, rsl_rl.check_rsl_rl_version())
    agent.device = "cpu"
    with closing(cartpole(1, 0, "cpu", wrapper="rsl_rl")) as env:
        runner = rsl_rl.create_rsl_rl_runner(env, agent)
        runner.load(str(checkpoint))
    return runner


@torch.no_grad()
def plain_loop(policy, seed, **settings):
    """The steps, the return and the success of each row's first episode."""
    with closing(cartpole(ROWS, seed, "cpu", **settings)) as env:
        core = env.unwrapped
        # An environment's first reset leaves out the joints' random velocities.
        env.reset()
        core.seed(seed)
        observation, _ = env.reset()
        totals, steps, episodes = torch.zeros(ROWS, dtype=torch.float64), 0, {}
        while len(episodes) < ROWS:
            observation, reward, *_ = env.step(policy(observation))
            totals, steps = totals + reward, steps + 1
            for row in core.reset_buf.nonzero()[:, 0].tolist():
                episodes.setdefault(row, (steps, float(totals[row]), not core.reset_terminated[row]))
    return [episodes[row] for row in range(ROWS)]


def survives(episode):
    assert episode.survived


def pushes(observation):
    return observation["policy"][:, :1] * 0 + 0.2


def outcomes(evaluation):
    return [(row.steps, row.total_reward, row.success) for row in evaluation.episodes]


@pytest.mark.parametrize("reuse", [False, True])
@pytest.mark.parametrize(
    ("settings", "ending"),
    [
        ({"wrapper": None}, "cart_out_of_bounds"),
        ({"wrapper": "make"}, "cart_out_of_bounds"),
        ({"wrapper": "rsl_rl", "clip": 0.1}, "cart_out_of_bounds"),
        ({"task": DIRECT}, "terminated"),
        ({"task": DIRECT, "wrapper": "rsl_rl"}, "terminated"),
    ],
    ids=["bare", "made", "wrapped", "direct", "direct wrapped"],
)
def test_episodes_equal_a_plain_loop(run, settings, ending, reuse):
    task = TensorTask(partial(cartpole, **settings), reuse=reuse)
    evaluation = evaluate(run / "model_1.pt", task, rules=[survives], episodes=2 * ROWS, batch=ROWS, clip=False)
    policy = trained_runner(run / "model_1.pt").get_inference_policy()
    first, second = (plain_loop(policy, seed, **settings) for seed in (0, ROWS))
    assert outcomes(evaluation) == first + second
    assert {row.ending for row in evaluation.episodes} == {ending, "time limit"}


def test_a_new_environment_starts_with_the_velocities_of_its_config():
    def notes_velocities(observation):
        seen.append(observation["policy"][:, 2:])
        return pushes(observation)

    seen = []
    evaluate(notes_velocities, TensorTask(cartpole, max_steps=1), episodes=ROWS, batch=ROWS, spot_check=False)
    assert (seen[0] != 0).all()


@pytest.mark.filterwarnings("ignore:.*ONNX")
def test_the_exports_of_play(run):
    runner = trained_runner(run / "model_1.pt")
    runner.export_policy_to_jit(path=str(run / "exported"), filename="policy.pt")
    runner.export_policy_to_onnx(path=str(run / "exported"), filename="policy.onnx")
    expected = plain_loop(runner.get_inference_policy(), 0)
    for name in ("policy.pt", "policy.onnx"):
        evaluation = evaluate(
            run / "exported" / name, TensorTask(cartpole), rules=[survives], episodes=ROWS, batch=ROWS
        )
        assert outcomes(evaluation) == [(steps, pytest.approx(total, abs=1e-4), up) for steps, total, up in expected]


@pytest.mark.parametrize(("task", "asset"), [(MANAGED, "robot"), (DIRECT, "cartpole")])
def test_measure_and_margins_see_the_state_before_the_reset(task, asset):
    def measure(env):
        return {"cart": env.unwrapped.scene[asset].data.joint_pos.torch[:, 0]}

    def ends_off_the_track(episode):
        assert (abs(episode.final["cart"]) > 1.1) == episode.ended_by("terminated")
        assert (episode.trace["seen"] == episode.trace["cart"]).all()

    callbacks = {
        "measure": measure,
        "signals": lambda observation, info: {"seen": observation["policy"][:, 0]},
        "margins": lambda observation, info: 1.1 - info["cart"].abs(),
    }
    with pytest.raises(PolicyEvalError, match=r"Set cfg\.compute_final_obs = True"):
        evaluate(pushes, TensorTask(partial(cartpole, task=task), **callbacks), episodes=ROWS, batch=ROWS)
    measured = TensorTask(partial(cartpole, task=task, final_obs=True), **callbacks)
    evaluation = evaluate(pushes, measured, rules=[ends_off_the_track], episodes=ROWS, batch=ROWS)
    assert evaluation.checks["ends_off_the_track"].count == ROWS
    assert [row.safe for row in evaluation.episodes] == [row.ending == "time limit" for row in evaluation.episodes]
    assert 0 < evaluation.safe.count < ROWS


def test_the_recipe_and_its_exit_status(project, run):
    # Its own episodes last 300 steps.
    shortened = recipe("Isaac Lab").replace("reuse=True", "reuse=True, max_steps=30")
    project.write("test_isaac_lab.py", shortened)
    project.write("conftest.py", recipe("Isaac Lab", title="conftest.py"))
    arguments = ("--policy", run / "model_1.pt", "--compare=random", "--episodes=8", "--policy-batch=4")
    arguments += ("--policy-record=2",)
    first = project.run(*arguments, "--policy-verify")
    assert (first.code, first.says("policy-verify", "no leak found")) == (0, True)
    serial = project.csv_bytes()
    assert len({row["start"] for row in project.rows()}) == 8
    assert project.run(*arguments, "-n", 2).code == 0
    assert project.csv_bytes() == serial
    assert project.run("--policy=random", "--episodes=4", "--policy-batch=4", "--require-success=0.9").code == 1


def test_init_writes_a_test_that_runs(project):
    assert main(["init", str(project.path), "--env=Isaac-Cartpole"]) == 0
    (test,) = project.path.glob("test_*.py")
    test.write_text(test.read_text().replace("TensorTask(make)", "TensorTask(make, max_steps=3)"))
    assert project.run("--episodes=2", "--policy-batch=2").code == 0
    assert [(row["evaluation"], row["steps"]) for row in project.rows()] == [("Isaac-Cartpole", "3")] * 2
