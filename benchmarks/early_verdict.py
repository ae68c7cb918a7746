"""How soon a regressed checkpoint is found, beside two runs of Stable-Baselines3's evaluate_policy.

The checkpoints are the cartpole example's, swapped. Ours stops early and has the baseline in its cache. Theirs runs
every episode of the horizon for both, in one environment, as it does by default.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from shutil import copytree, rmtree

import gymnasium
import mujoco
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from turns import print_head, print_row, ratios, with_spread

from pytest_policyeval import GateFailed, evaluate

CARTPOLE = Path(__file__).parents[1] / "examples" / "cartpole"
GOOD, REGRESSED = CARTPOLE / "new.pt", CARTPOLE / "old.pt"
sys.path.insert(0, str(CARTPOLE))
from cartpole import CartPole  # noqa: E402
from test_cartpole import test_balances  # noqa: E402


class CartPoleEnv(gymnasium.Env):
    """The example's task, as the least that a Gymnasium environment can be."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (4,))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self):
        self.model = mujoco.MjModel.from_xml_path(str(CartPole.model))
        self.data = mujoco.MjData(self.model)
        self.limit = round(CartPole.time_limit / (CartPole.substeps * self.model.opt.timestep))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        mujoco.mj_resetData(self.model, self.data)
        self.data.qpos = self.np_random.uniform(-CartPole.start_range, CartPole.start_range)
        self.data.qvel = self.np_random.uniform(-CartPole.start_speed, CartPole.start_speed, 2)
        self.steps = 0
        return self.observe(), {}

    def observe(self):
        return np.concatenate([self.data.qpos, self.data.qvel], dtype=np.float32)

    def step(self, action):
        self.data.ctrl = action
        mujoco.mj_step(self.model, self.data, CartPole.substeps)
        self.steps += 1
        position, angle = self.data.qpos
        ended = abs(angle) > 0.9 or abs(position) > 2.4
        return self.observe(), np.cos(angle) - 0.1 * position**2, ended, self.steps == self.limit, {}


def agent_with(checkpoint):
    """Return a PPO agent whose actor has the checkpoint's weights. The two networks have one shape."""
    agent = PPO("MlpPolicy", CartPoleEnv(), seed=0, device="cpu")
    actor = torch.nn.Sequential(*agent.policy.mlp_extractor.policy_net, agent.policy.action_net)
    actor.load_state_dict(torch.jit.load(checkpoint).state_dict())
    return agent


def timed(function):
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


def theirs(agents, horizon):
    good, regressed = (evaluate_policy(agent, agent.get_env(), horizon)[0] for agent in agents)
    assert regressed < good


def in_python(policy, horizon, **options):
    options |= {"rules": test_balances, "episodes": horizon, "cache": "cache", "device": "cpu"}
    return evaluate(policy, CartPole(), **options)


def our_verdict(horizon):
    try:
        in_python(REGRESSED, horizon, compare=GOOD, early_stop=True, fail_if_worse=True)
    except GateFailed:
        return
    raise AssertionError("the regression was not found")


def command(horizon, *flags):
    arguments = [str(CARTPOLE), f"--episodes={horizon}", "--policy-cache=cache", "--policy-out=out", *flags]
    return subprocess.run([sys.executable, "-m", "pytest", *arguments], capture_output=True, text=True)


def our_command(horizon, *flags):
    done = command(horizon, f"--policy={REGRESSED}", f"--compare={GOOD}", "--policy-early-stop", *flags)
    assert done.returncode == 1, done.stdout


def with_only_the_baseline_cached(function):
    rmtree("cache")
    copytree("baseline", "cache")
    return timed(function)


def seconds_at(horizon, turns):
    rmtree("cache", ignore_errors=True)
    rmtree("baseline", ignore_errors=True)
    in_python(GOOD, horizon)
    command(horizon, f"--policy={GOOD}", "--policy-record=0")
    copytree("cache", "baseline")
    agents = [agent_with(GOOD), agent_with(REGRESSED)]
    contenders = {
        "evaluate()": lambda: our_verdict(horizon),
        "the whole pytest command, no recordings": lambda: our_command(horizon, "--policy-record=0"),
        "the whole pytest command": lambda: our_command(horizon),
    }
    seconds = {name: [] for name in ("evaluate_policy, twice", *contenders)}
    for _ in range(turns):
        seconds["evaluate_policy, twice"].append(timed(lambda: theirs(agents, horizon)))
        for name, run in contenders.items():
            seconds[name].append(with_only_the_baseline_cached(run))
    return seconds


def main(horizons, turns):
    measured = [seconds_at(horizon, turns) for horizon in horizons]
    columns = [f"a horizon of {horizon:,}" for horizon in horizons]
    print_head("seconds", columns)
    for name in measured[0]:
        print_row(name, [with_spread(each[name], 2) for each in measured])
    print_head("times sooner", columns)
    for name in list(measured[0])[1:]:
        print_row(name, [with_spread(ratios(each["evaluate_policy, twice"], each[name]), 1) for each in measured])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--horizon", type=int, action="append")
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main(arguments.horizon or [200, 1000], arguments.turns)
