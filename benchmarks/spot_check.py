"""What the spot check costs a run of about a minute: `python benchmarks/spot_check.py`.

The check's own time is taken inside the run, because two runs differ by more than it costs. It exits with 1 above 5%.
"""

import argparse
import sys
import time
import warnings
from functools import wraps
from pathlib import Path

import torch

from pytest_policyeval import GymTask, evaluate
from pytest_policyeval.rollout.spot_check.checker import SpotChecker
from pytest_policyeval.rollout.spot_check.replay.logs import EpisodeLog, PlayerLog

CARTPOLE = Path(__file__).parents[1] / "examples" / "cartpole"
sys.path.insert(0, str(CARTPOLE))
from cartpole import CartPole  # noqa: E402

spent = []


def timed(method):
    @wraps(method)
    def call(*arguments):
        started = time.perf_counter()
        try:
            return method(*arguments)
        finally:
            spent.append(time.perf_counter() - started)

    return call


def network(inputs, width, layers, outputs):
    torch.manual_seed(0)
    hidden = [part for _ in range(layers) for part in (torch.nn.Linear(width, width), torch.nn.Tanh())]
    return torch.nn.Sequential(torch.nn.Linear(inputs, width), *hidden, torch.nn.Linear(width, outputs))


def cases(scale):
    """Yield a name, a policy, a task and a number of episodes."""
    yield "the cartpole example: many batches", CARTPOLE / "new.pt", CartPole(), int(60_000 * scale)
    yield "HalfCheetah-v5: the task dominates", network(17, 64, 1, 6), GymTask("HalfCheetah-v5"), int(1_000 * scale)
    large = network(17, 2048, int(6 * scale) or 1, 6)
    yield "a large network on it: two batches", large, GymTask("HalfCheetah-v5"), 100


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="a factor on the length of the runs")
    scale = parser.parse_args().scale
    methods = {SpotChecker: ("__init__", "read", "check"), PlayerLog: ("asked", "stepped"), EpisodeLog: ("stepped",)}
    for cls, names in methods.items():
        for name in names:
            setattr(cls, name, timed(getattr(cls, name)))
    warnings.simplefilter("ignore")
    print("| run | episodes | seconds | the spot check |\n|---|--:|--:|--:|")
    shares = []
    for name, policy, task, episodes in cases(scale):
        spent.clear()
        started = time.perf_counter()
        evaluate(policy, task, episodes=episodes)
        without = time.perf_counter() - started - sum(spent)
        shares.append(sum(spent) / without)
        print(f"| {name} | {episodes:,} | {without:.0f} | {shares[-1]:.1%} |", flush=True)
    return int(max(shares) > 0.05)


if __name__ == "__main__":
    sys.exit(main())
