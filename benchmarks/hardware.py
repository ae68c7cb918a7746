"""What hardware=True costs: `python benchmarks/hardware.py`.

The settings take turns, and a ratio of speeds is the median of those between neighbouring turns, by processor time.
It exits with 1 if hardware=True costs a legged robot more than 25% of its speed.
"""

import argparse
import sys
import time
import warnings
from statistics import median

import ported
import torch

from pytest_policyeval import evaluate

WIDTH = 64
LEAST_SPEED = 0.75


class Cheetah(ported.HalfCheetah):
    time_limit = 15.0


class ControlledCheetah(Cheetah):
    """Its actions are joint angles, which a PD controller follows at every substep."""

    def act(self, sim, action):
        self.target = action

    def substep(self, sim):
        sim.ctrl[:] = self.target - sim.qpos[:, 3:] - 0.02 * sim.qvel[:, 3:]


class Ant(ported.Ant):
    time_limit = 4.0

    def endings(self, sim):
        return {}


class Pendulum(ported.InvertedPendulum):
    time_limit = 20.0

    def endings(self, sim):
        return {}


# Name -> the task, its robot, and the sizes of an observation and an action.
CASES = {
    "HalfCheetah": (Cheetah, "torso", 17, 6),
    "HalfCheetah, PD in `substep`": (ControlledCheetah, "torso", 17, 6),
    "Ant": (Ant, "torso", 105, 8),
    "InvertedPendulum": (Pendulum, "cart", 4, 1),
}


def network(inputs, outputs):
    torch.manual_seed(0)
    linear, tanh = torch.nn.Linear, torch.nn.Tanh
    return torch.nn.Sequential(linear(inputs, 64), tanh(), linear(64, 64), tanh(), linear(64, outputs))


def seconds(policy, task, hardware):
    """Return the processor time of one batch. On one thread, none of it is spent waiting."""
    started = time.process_time()
    evaluate(policy, task, episodes=WIDTH, batch=WIDTH, threads=1, spot_check=False, hardware=hardware)
    return time.process_time() - started


def speeds(task_class, robot, inputs, outputs, rounds):
    """Return the speed with hardware=True over that without, and over that without a robot either."""
    policy, bare, with_robot = network(inputs, outputs), task_class(), task_class()
    with_robot.robot = robot
    over_robot, over_bare = [], []
    for _ in range(rounds):
        without = seconds(policy, with_robot, hardware=False)
        measured = seconds(policy, with_robot, hardware=True)
        over_robot.append(without / measured)
        over_bare.append(seconds(policy, bare, hardware=False) / measured)
    return median(over_robot), median(over_bare)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    warnings.simplefilter("ignore")
    print("| task | speed with `hardware=True` / without | / without `robot` either |\n|---|--:|--:|")
    fast_enough = True
    for name, case in CASES.items():
        over_robot, over_bare = speeds(*case, rounds)
        print(f"| {name} | {over_robot:.2f} | {over_bare:.2f} |", flush=True)
        if case[0] is not Pendulum:
            fast_enough &= over_robot >= LEAST_SPEED
    return int(not fast_enough)


if __name__ == "__main__":
    sys.exit(main())
