"""TensorTask against mjlab itself, with checkpoints that its `train` wrote: tox -e mjlab."""

import dataclasses
import os
import subprocess
import sys
from functools import partial

import pytest
import torch
from recipes import recipe

from pytest_policyeval import PolicyEvalError, TensorTask, evaluate
from pytest_policyeval.cli.main import main

envs = pytest.importorskip("mjlab.envs")
managers = pytest.importorskip("mjlab.managers")
registry = pytest.importorskip("mjlab.tasks.registry")
rl = pytest.importorskip("mjlab.rl")

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*")

GO1 = "Mjlab-Velocity-Flat-Unitree-Go1"
CARTPOLE = "Mjlab-Cartpole-Balance"
ROWS = 6


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The folder of a run of two iterations."""
    folder = tmp_path_factory.mktemp("training")
    options = (
        "--env.scene.num-envs 4 --agent.max-iterations 2 --agent.num-steps-per-env 8 "
        "--agent.logger tensorboard --agent.upload-model False --gpu-ids None"
    )
    command = [sys.executable, "-m", "mjlab.scripts.train", GO1, *options.split()]
    subprocess.run(command, cwd=folder, env=os.environ | {"WANDB_MODE": "disabled"}, check=True)
    (found,) = folder.glob("logs/rsl_rl/*/*")
    return found


def pushed(num_envs, seed, device, *, wrapped=False, clip=None, curriculum=False, auto_reset=True, swing=True):
    """Go1 with its noise and startup events, for 30 steps in which pushes tip some rows over."""
    cfg = registry.load_env_cfg(GO1)
    cfg.scene.num_envs, cfg.seed, cfg.episode_length_s, cfg.auto_reset = num_envs, seed, 0.6, auto_reset
    cfg.terminations["fell_over"].params["limit_angle"] = 0.15
    cfg.events["push_robot"].interval_range_s = (0.1, 0.3)
    if not swing:
        del cfg.rewards["foot_swing_height"]
    if not curriculum:
        cfg.curriculum = {}
    env = envs.ManagerBasedRlEnv(cfg, device)
    if wrapped:
        return rl.RslRlVecEnvWrapper(env, clip)
    return env


def cartpole(num_envs, seed, device, change=None):
    cfg = registry.load_env_cfg(CARTPOLE)
    cfg.scene.num_envs, cfg.seed, cfg.episode_length_s = num_envs, seed, 0.5
    if change is not None:
        change(cfg)
    return envs.ManagerBasedRlEnv(cfg, device)


def trained_policy(checkpoint):
    """The policy as mjlab's `play` loads it. Loading sets its environment's step counter, so it gets its own."""
    runner = rl.MjlabOnPolicyRunner(pushed(1, 0, "cpu", wrapped=True), dataclasses.asdict(registry.load_rl_cfg(GO1)))
    runner.load(str(checkpoint), load_cfg={"actor": True}, map_location="cpu")
    return runner.get_inference_policy()


@torch.no_grad()
def plain_loop(policy, seed, **settings):
    """The steps, the return and the success of each row's first episode."""
    env = pushed(ROWS, seed, "cpu", **settings)
    env.seed(seed)
    observation, _ = env.reset()
    totals, steps, episodes = torch.zeros(ROWS, dtype=torch.float64), 0, {}
    while len(episodes) < ROWS:
        observation, reward, *_ = env.step(policy(observation))
        totals, steps = totals + reward, steps + 1
        for row in env.unwrapped.reset_buf.nonzero()[:, 0].tolist():
            fell = bool(env.unwrapped.termination_manager.get_term("fell_over")[row])
            episodes.setdefault(row, (steps, float(totals[row]), not fell))
    return [episodes[row] for row in range(ROWS)]


def stays_up(episode):
    assert not episode.ended_by("fell_over")


def outcomes(evaluation):
    return [(row.steps, row.total_reward, row.success) for row in evaluation.episodes]


@pytest.fixture(autouse=True)
def one_thread():
    """A second thread changes the last bits of a plain loop's sums."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("settings", [{}, {"wrapped": True, "clip": 0.05}], ids=["bare", "wrapped"])
def test_episodes_equal_a_plain_loop(run, settings):
    task = TensorTask(partial(pushed, **settings))
    evaluation = evaluate(run / "model_1.pt", task, rules=[stays_up], episodes=2 * ROWS, batch=ROWS)
    policy = trained_policy(run / "model_1.pt")
    expected = plain_loop(policy, 0, **settings) + plain_loop(policy, ROWS, **settings)
    assert outcomes(evaluation) == expected
    assert [row.ending for row in evaluation.episodes] == ["time limit" if up else "fell_over" for *_, up in expected]
    assert 0 < evaluation.success.count < 2 * ROWS


def test_the_wrapper_clips_even_if_the_evaluation_does_not(run):
    task = TensorTask(partial(pushed, wrapped=True, clip=0.05))
    evaluation = evaluate(run / "model_1.pt", task, rules=[stays_up], episodes=ROWS, batch=ROWS, clip=False)
    policy = trained_policy(run / "model_1.pt")
    assert outcomes(evaluation) == plain_loop(policy, 0, wrapped=True, clip=0.05) != plain_loop(policy, 0, wrapped=True)


@pytest.mark.filterwarnings("ignore:.*ONNX")
def test_exports_and_the_live_policy_read_the_actors_group(run):
    policy = trained_policy(run / "model_1.pt")
    expected = plain_loop(policy, 0)
    torch.jit.script(policy.as_jit()).save(str(run / "policy.pt"))
    (onnx,) = run.glob("*.onnx")
    for given in (onnx, run / "policy.pt", policy):
        evaluation = evaluate(given, TensorTask(pushed), rules=[stays_up], episodes=ROWS, batch=ROWS, spot_check=False)
        assert outcomes(evaluation) == [(steps, pytest.approx(total, abs=1e-4), up) for steps, total, up in expected]


def test_two_checkpoints_meet_the_same_world(run):
    def measure(env):
        return {
            "friction": env.sim.model.geom_friction[:, :, 0].sum(dim=1),
            "command": env.command_manager.get_command("twist"),
            "counter": torch.full((env.num_envs,), env.common_step_counter),
        }

    def note_world(episode):
        world = [episode.trace[name][0].tolist() for name in ("friction", "command", "counter")]
        worlds.setdefault(episode.number, []).append(world)

    worlds = {}
    task = TensorTask(partial(pushed, curriculum=True), measure=measure)
    checkpoints = {"policy": run / "model_1.pt", "compare": run / "model_0.pt"}
    with pytest.warns(UserWarning, match=r"The curriculum \('command_vel'\) starts every batch at step 0"):
        evaluation = evaluate(task=task, rules=[note_world], episodes=2 * ROWS, batch=ROWS, **checkpoints)
    assert [first == second for first, second in worlds.values()] == [True] * 2 * ROWS
    assert len({first[0] for first, _ in worlds.values()}) == 2 * ROWS
    assert {first[2] for first, _ in worlds.values()} == {1}
    assert [row.start for row in evaluation.episodes] == [row.start for row in evaluation.baseline.episodes]
    assert outcomes(evaluation) != outcomes(evaluation.baseline)


def test_the_start_covers_what_startup_events_drew():
    def with_friction(num_envs, seed, device, friction):
        env = pushed(num_envs, seed, device)
        env.sim.model.geom_friction[1, 0, 1] = friction
        return env

    tasks = [TensorTask(partial(with_friction, friction=friction), max_steps=1) for friction in (0.1, 0.2)]
    first, second = (evaluate("noop", task, episodes=2, batch=2, spot_check=False).episodes for task in tasks)
    assert [one.start == other.start for one, other in zip(first, second, strict=True)] == [True, False]


def test_measure_reads_the_state_before_the_reset():
    def measure(env):
        tilt = torch.acos(-env.scene["robot"].data.projected_gravity_b[:, 2])
        return {"tilt": tilt, "qpos": env.sim.data.qpos}

    def tilts_at_its_end(episode):
        assert episode.trace["qpos"].shape == (episode.steps, 19)
        assert (episode.trace["tilt"][:-1] <= 0.15).all()
        assert (episode.final["tilt"] > 0.15) == episode.ended_by("fell_over")

    evaluation = evaluate(
        "noop", TensorTask(pushed, measure=measure), rules=[tilts_at_its_end], episodes=ROWS, batch=ROWS
    )
    assert evaluation.success.count == ROWS
    assert {row.ending for row in evaluation.episodes} == {"fell_over", "time limit"}


def test_margins_need_the_last_observation():
    def margins(observation, info):
        # The critic's group has the projected gravity without noise.
        return 0.15 - torch.acos(-observation["critic"][:, 8])

    with pytest.raises(PolicyEvalError, match=r"Set cfg\.auto_reset = False"):
        evaluate("noop", TensorTask(pushed, margins=margins), episodes=ROWS, batch=ROWS)
    evaluation = evaluate(
        "noop", TensorTask(partial(pushed, auto_reset=False), margins=margins), episodes=ROWS, batch=ROWS
    )
    assert [row.safe for row in evaluation.episodes] == [row.ending == "time limit" for row in evaluation.episodes]
    assert 0 < evaluation.safe.count < ROWS


def test_diverged_physics_is_a_problem_even_if_a_term_ends_the_row():
    def spoil(env, env_ids):
        if env.common_step_counter == 3:
            env.sim.data.qvel[1, 0] = torch.nan

    def change(cfg):
        cfg.events["spoil"] = managers.EventTermCfg(func=spoil, mode="step")
        cfg.terminations["nan"] = managers.TerminationTermCfg(func=envs.mdp.nan_detection)
        for group in cfg.observations.values():
            group.nan_policy = "sanitize"

    with pytest.warns(UserWarning, match="simulation problem in 1 of 3"):
        evaluation = evaluate("noop", TensorTask(partial(cartpole, change=change)), episodes=3, batch=3)
    assert [(row.ending, row.steps, row.problem) for row in evaluation.episodes] == [
        ("time limit", 10, None),
        ("simulation problem", 4, "MuJoCo met a huge or non-finite position"),
        ("time limit", 10, None),
    ]


def test_dropped_constraints_get_a_notice():
    def cramped(num_envs, seed, device):
        cfg = registry.load_env_cfg(GO1, play=True)
        cfg.scene.num_envs, cfg.sim.njmax = num_envs, 28
        return envs.ManagerBasedRlEnv(cfg, device)

    def strains(groups):
        """Every joint is driven to its limit, which adds a constraint."""
        return groups["actor"][:, :12] * 0 + 20

    with pytest.warns(UserWarning, match=r"Raise cfg\.sim\.nconmax and cfg\.sim\.njmax"):
        evaluate(strains, TensorTask(cramped, max_steps=40), episodes=2, batch=2, spot_check=False)


def test_a_config_for_playing_needs_a_time_limit():
    def playing(num_envs, seed, device):
        cfg = registry.load_env_cfg(CARTPOLE, play=True)
        cfg.scene.num_envs = num_envs
        return envs.ManagerBasedRlEnv(cfg, device)

    with pytest.raises(PolicyEvalError, match=r"as in a config for playing\. Give TensorTask a max_steps"):
        evaluate("noop", TensorTask(playing), episodes=2, batch=2)


def test_reuse_changes_no_episode_without_startup_events():
    fresh, reused = (
        evaluate("random", TensorTask(cartpole, reuse=reuse), compare="noop", episodes=9, batch=3)
        for reuse in (False, True)
    )
    assert (reused.episodes, reused.baseline.episodes) == (fresh.episodes, fresh.baseline.episodes)
    assert len({row.start for row in reused.episodes}) == 9


def test_reuse_is_refused_for_a_reward_term_that_no_reset_clears():
    # This term keeps the feet's peak heights.
    with pytest.raises(PolicyEvalError, match=r"keep something across a reset.*Leave out reuse=True"):
        evaluate("random", TensorTask(pushed, reuse=True), compare="noop", episodes=4, batch=2)


def test_reuse_notices_startup_events_and_refuses_a_curriculum():
    task = TensorTask(partial(pushed, swing=False), reuse=True)
    with pytest.warns(UserWarning, match="the startup events .*foot_friction.* ran once"):
        evaluation = evaluate("random", task, compare="noop", episodes=4, batch=2)
    assert [row.start for row in evaluation.episodes] == [row.start for row in evaluation.baseline.episodes]
    with pytest.raises(PolicyEvalError, match=r"curriculum \('command_vel'\) would carry"):
        evaluate("noop", TensorTask(partial(pushed, curriculum=True), reuse=True), episodes=2, batch=2)


def test_the_recipe_with_any_workers(project, run):
    # Its own episodes last 1,000 steps.
    shortened = recipe("mjlab").replace("measure=measure", "measure=measure, max_steps=20")
    project.write("test_mjlab.py", shortened)
    arguments = ("--policy", f"{run}:latest", "--compare", run / "model_0.pt", "--episodes=4", "--policy-batch=2")
    arguments += ("--policy-record=2",)
    assert project.run(*arguments, WANDB_MODE="disabled").code == 0
    # Two iterations of training teach it to follow no command.
    assert [row["steps"] for row in project.rows()] == ["20"] * 8
    assert "false" in {row["success"] for row in project.rows()}
    assert "not recorded" not in {notice["kind"] for notice in project.evaluation()["notices"]}
    assert len(list(project.results.rglob("*.mcap"))) >= 2
    serial = project.csv_bytes()
    assert project.run(*arguments, "-n", 2, WANDB_MODE="disabled").code == 0
    assert project.csv_bytes() == serial


def test_init_writes_a_test_that_runs(project):
    assert main(["init", str(project.path), "--env=Mjlab-Velocity-Flat-Unitree-Go1"]) == 0
    (test,) = project.path.glob("test_*.py")
    test.write_text(test.read_text().replace("TensorTask(make)", "TensorTask(make, max_steps=3)"))
    assert project.run("--episodes=2", "--policy-batch=2", WANDB_MODE="disabled").code == 0
    assert [(row["evaluation"], row["steps"]) for row in project.rows()] == [
        ("Mjlab-Velocity-Flat-Unitree-Go1", "3")
    ] * 2
