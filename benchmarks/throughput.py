"""Control steps a second, beside Stable-Baselines3, Gymnasium's vector environments, envpool and the physics alone.

The contenders take turns. A ratio is the median of those between neighbouring turns, which met the same noise.
"""

import argparse
import os
import tempfile
import time
import warnings
from collections import defaultdict
from contextlib import ExitStack
from statistics import median

import torch
from contenders import STEPS, contenders

# Of each group of contenders, in one round.
_TURNS = (4, 2, 1)
_RATIOS = (
    ("MujocoTask", "physics alone"),
    ("physics and policy alone", "physics alone"),
    ("MujocoTask", "envpool"),
    ("MujocoTask", "evaluate_policy, 64 environments"),
    ("MujocoTask", "evaluate_policy, default"),
    ("MujocoTask, every metric", "MujocoTask"),
    ("GymTask", "SyncVectorEnv"),
)


def rates_of(name, rounds):
    """Contender -> its rate in each turn."""
    rates = defaultdict(list)
    with ExitStack() as closing:
        groups = zip(contenders(name, closing), _TURNS, strict=True)
        order = [each for group, turns in groups for each in [*group.items()] * turns]
        for _ in range(rounds):
            for contender, run in order:
                started = time.perf_counter()
                steps = run()
                rates[contender].append(steps / (time.perf_counter() - started))
                assert steps % STEPS[name] == 0, f"an episode of {contender} ended early"
    return rates


def ratio(first, second):
    each = len(first) // len(second)
    return median(rate / second[turn // each] for turn, rate in enumerate(first))


def main(names, rounds):
    tasks = [rates_of(name, rounds) for name in names]
    print(f"| steps a second | {' | '.join(names)} |\n|---|{'--:|' * len(names)}")
    for contender in {contender: None for rates in tasks for contender in rates}:
        cells = (f"{median(rates[contender]):,.0f}" if contender in rates else "" for rates in tasks)
        print(f"| {contender} | {' | '.join(cells)} |")
    for first, second in _RATIOS:
        cells = (f"{ratio(rates[first], rates[second]):.2f}" if first in rates else "" for rates in tasks)
        print(f"| **{first} / {second}** | {' | '.join(cells)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--task", action="append", choices=list(STEPS))
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    # MuJoCo logs its warnings into the working directory.
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main(arguments.task or list(STEPS), arguments.rounds)
