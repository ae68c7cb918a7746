"""Control steps a second, beside Stable-Baselines3's evaluate_policy and beside the physics alone.

Every contender runs 64 episodes of the same length with the same 64x64 torch network. Episodes do not end early, so
the work is equal. The contenders take turns, and each ratio is the median over the rounds.
"""

import argparse
import os
import statistics
import tempfile
import time
import warnings

import gymnasium
import mujoco
import numpy as np
import ported
import torch
from mujoco.batch import Batch
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv

from pytest_policyeval import evaluate

WIDTH = 64
STEPS = {"InvertedPendulum": 1000, "HalfCheetah": 1000, "Ant": 200}


class NeverTerminates(gymnasium.Wrapper):
    def step(self, action):
        observation, reward, _, truncated, info = self.env.step(action)
        return observation, reward, False, truncated, info


def endless(name, steps):
    """The ported task, which still works out its endings at every step, though none of them fires."""
    base = getattr(ported, name)
    source = base.model
    model = source.compile() if isinstance(source, mujoco.MjSpec) else mujoco.MjModel.from_xml_path(str(source))

    class Endless(base):
        time_limit = steps * base.substeps * model.opt.timestep

        def endings(self, sim):
            return {key: value & False for key, value in super().endings(sim).items()}

    return Endless(), model


def contenders(name, steps):
    envs = DummyVecEnv([lambda: NeverTerminates(gymnasium.make(f"{name}-v5", max_episode_steps=steps))] * WIDTH)
    agent = PPO("MlpPolicy", envs, seed=0, device="cpu")
    network = torch.nn.Sequential(*agent.policy.mlp_extractor.policy_net, agent.policy.action_net)
    task, model = endless(name, steps)
    start, controls = [], []

    class Taped(type(task)):
        def act(self, sim, action):
            if not start:
                start.extend([sim.qpos.copy(), sim.qvel.copy()])
            controls.append(np.array(action))
            super().act(sim, action)

    evaluate(network, Taped(), episodes=WIDTH)

    def ours():
        assert sum(row.steps for row in evaluate(network, task, episodes=WIDTH).episodes) == WIDTH * steps

    def baseline():
        envs.seed(0)
        assert sum(evaluate_policy(agent, envs, WIDTH, return_episode_rewards=True)[1]) == WIDTH * steps

    def physics():
        """The very same trajectories, with nothing but the controls written between steps."""
        batch = Batch(model, WIDTH, len(os.sched_getaffinity(0)), persistent=True)
        batch.qpos, batch.qvel = start
        ctrl = batch.ctrl
        for control in controls:
            ctrl[:] = control
            batch.step(nstep=task.substeps)

    def with_metrics():
        assert {"spl", "avg_jerk", "max_contact_force_n"} <= set(
            evaluate(network, measured(task), episodes=WIDTH).metrics
        )

    runs = {"policyeval": ours, "evaluate_policy": baseline, "physics": physics}
    return runs, {"with": with_metrics, "without": ours} if name == "HalfCheetah" else {}


def measured(task):
    """The same task with every metric switched on."""

    class Measured(type(task)):
        tracked = robot = "torso"

        def stages(self, sim):
            return {"started": sim.qpos[:, 0] > 0.1, "far": sim.qpos[:, 0] > 5}

        def safety_events(self, sim):
            return {"tipped": abs(sim.qpos[:, 2]) > 1}

        def vetoed(self, sim):
            return abs(sim.ctrl[:, 0]) > 0.9

        def colliding(self, sim):
            return sim.qpos[:, 1] < -0.3

        def route(self, sim):
            return {"goal": [10, 0], "radius": 0.5, "length": 9.5, "turning": 0}

    return Measured()


def seconds(run):
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


def main(rounds):
    print("| task | policyeval | evaluate_policy, 64 envs | physics alone | vs evaluate_policy | vs physics |")
    print("|---|--:|--:|--:|--:|--:|")
    kept = []
    for name, steps in STEPS.items():
        runs, pair = contenders(name, steps)
        for _ in range(rounds if pair else 0):
            kept.append(seconds(pair["without"]) / seconds(pair["with"]))
        times = [{key: seconds(run) for key, run in runs.items()} for _ in range(rounds)]
        rates = [f"{WIDTH * steps / statistics.median(each[key] for each in times):,.0f}" for key in runs]
        ratios = [
            f"{statistics.median(each[key] / each['policyeval'] for each in times):.2f}" for key in list(runs)[1:]
        ]
        print("|", " | ".join([name, *rates, *ratios]), "|", flush=True)
    print(f"With every metric on, HalfCheetah keeps {statistics.median(kept):.2f} of its speed")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    # MuJoCo logs its warnings into the working directory.
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main(parser.parse_args().rounds)
