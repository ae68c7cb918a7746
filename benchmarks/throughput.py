"""Control steps a second, beside Stable-Baselines3, Gymnasium's vector environments, envpool and the physics alone.

The contenders take turns. Each figure is the median of the turns, with the lowest and the highest.
"""

import argparse
import os
import tempfile
import warnings
from contextlib import ExitStack

import mujoco
import torch
from contenders import STEPS, contenders
from turns import print_head, print_row, rates_in_turns, ratios, with_spread

_RATIOS = (
    ("MujocoTask", "physics alone"),
    ("MujocoTask", "physics alone, no profiler"),
    ("physics and policy, no profiler", "physics alone, no profiler"),
    ("two batches overlapped", "physics and policy, no profiler"),
    ("MujocoTask", "envpool"),
    ("physics alone, no profiler", "envpool"),
    ("MujocoTask", "evaluate_policy, 64 environments"),
    ("MujocoTask", "evaluate_policy, default"),
    ("MujocoTask, every metric", "MujocoTask"),
    ("MujocoTask, 256 short episodes", "physics alone, 256 short episodes"),
    ("MujocoTask, 256 short episodes", "physics alone, 256 short episodes, no profiler"),
    ("GymTask", "SyncVectorEnv"),
)


def rates_of(name, turns):
    with ExitStack() as closing:
        batched, unmodified = contenders(name, closing)
        # A turn of the second group takes longer.
        return rates_in_turns(batched, turns) | rates_in_turns(unmodified, max(1, turns - 2))


def main(names, turns):
    tasks = [rates_of(name, turns) for name in names]
    print_head("thousand steps a second", names)
    for contender in {contender: None for rates in tasks for contender in rates}:
        thousands = ([rate / 1000 for rate in rates.get(contender, ())] for rates in tasks)
        print_row(contender, [with_spread(each, 1) if each else "" for each in thousands])
    print_head("ratio", names)
    for first, second in _RATIOS:
        cells = [with_spread(ratios(rates[first], rates[second]), 2) if first in rates else "" for rates in tasks]
        print_row(f"{first} / {second}", cells)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--task", action="append", choices=list(STEPS))
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    # Each copy of one of Gymnasium's models would warn of a deprecated attribute.
    mujoco.set_mju_user_warning(lambda text: None)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main(arguments.task or list(STEPS), arguments.turns)
