"""Whole pytest runs on an unmodified Gymnasium environment, beside a loop over SyncVectorEnv.

pytest's time includes starting Python and its workers, and writing the reports. The loop's includes none of that.
"""

import argparse
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import gymnasium
import torch
from contenders import STEPS, network_of, vector_loop
from stable_baselines3 import PPO
from tapes import WIDTH

TEST = """
import pytest

pytestmark = pytest.mark.policyeval(task="HalfCheetah-v5", policy="policy.pt")

@pytest.mark.success_rule
def test_lasts(episode):
    episode.check("lasted", episode.survived)
"""


def loop_seconds(network, batches):
    started = time.perf_counter()
    envs = gymnasium.make_vec("HalfCheetah-v5", WIDTH, vectorization_mode="sync")
    for _ in range(batches):
        assert vector_loop(network, envs, envs.single_action_space) == WIDTH * STEPS["HalfCheetah"]
    return time.perf_counter() - started


def pytest_seconds(folder, batches, workers):
    flags = f"--episodes={WIDTH * batches}", "--require-success=1", "--policy-record=0", "--policy-device=cpu"
    started = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "pytest", f"-n{workers}", *flags], cwd=folder, check=True, capture_output=True
    )
    return time.perf_counter() - started


def main(folder, rounds, workers):
    network = network_of(PPO("MlpPolicy", "HalfCheetah-v5", seed=0, device="cpu"))
    torch.jit.script(network).save(folder / "policy.pt")
    (folder / "test_cheetah.py").write_text(TEST)
    # About a minute for pytest.
    batches = 2 * workers * max(1, round(25 / loop_seconds(network, 1)))
    for _ in range(rounds):
        # Half before and half after, in case the machine's speed drifts.
        before = loop_seconds(network, batches // 2)
        ours = pytest_seconds(folder, batches, workers)
        loop = before + loop_seconds(network, batches // 2)
        facts = f"pytest -n {workers} {ours:.0f} s, SyncVectorEnv {loop:.0f} s: {loop / ours:.2f} times as fast"
        print(f"{WIDTH * batches:,} HalfCheetah-v5 episodes: {facts}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), arguments.rounds, arguments.workers)
