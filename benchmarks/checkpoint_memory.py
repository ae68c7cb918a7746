"""A selection's peak memory with few and with many checkpoints: `python benchmarks/checkpoint_memory.py`."""

import multiprocessing
import resource
import sys
import tempfile
import warnings
from pathlib import Path

import torch

from pytest_policyeval import evaluate

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
from training_runs import Reach, reaches

FEW, MANY = 4, 64


class Heavy(torch.nn.Module):
    """Its file has 20 MB."""

    def __init__(self):
        super().__init__()
        self.weights = torch.nn.Parameter(torch.rand(5_000_000))

    def forward(self, observation):
        return observation[:, :1] * 0 + self.weights[0]


def peak_memory(checkpoints):
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as run:
        for step in range(checkpoints):
            torch.jit.script(Heavy()).save(f"{run}/model_{step}.pt")
        evaluate(None, Reach(), rules=[reaches], select=run, budget=40 * checkpoints, episodes=8)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        few, many = pool.map(peak_memory, [FEW, MANY], chunksize=1)
    print(f"{MANY} checkpoints take {many / few:.2f} times the peak memory of {FEW}.")
