"""The speed of an evaluation with five conditions, as a share of its speed with none.

The two run at once, in two processes on one core, and are timed in processor time. So a machine whose speed drifts
slows both alike. A whole evaluation includes the trials that check each condition's effect, which a worker runs once.
Its later batches do not. This needs Linux.
"""

import argparse
import os
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from statistics import median
from typing import NamedTuple

import ported
import torch

from pytest_policyeval import GymTask, evaluate, vary

WIDTH = 64
# Episodes are as long as in throughput.py.
CHEETAH_STEPS = 1000
ANT_STEPS = 200
CONDITIONS = {
    "push": vary.Push("torso", 0, 30),
    "friction": vary.Friction(0.5, 1.2),
    "payload": vary.Payload("torso", 0, 1),
    "strength": vary.MotorStrength(0.8, 1.2),
    "latency": vary.ActionDelay(0, 2),
}


class HalfCheetah(ported.HalfCheetah):
    time_limit = CHEETAH_STEPS * 0.05


class Ant(ported.Ant):
    time_limit = ANT_STEPS * 0.05

    def endings(self, sim):
        """No episode ends early, so the work is equal."""
        return {}


def height(env, info):
    return {"height": env.data.qpos[1]}


# Each task, with the sizes of its observation and its action.
TASKS = {
    "HalfCheetah as a MujocoTask": (HalfCheetah(), 17, 6),
    "HalfCheetah-v5 as a GymTask": (GymTask("HalfCheetah-v5", max_steps=CHEETAH_STEPS), 17, 6),
    "the same with a callback": (GymTask("HalfCheetah-v5", max_steps=CHEETAH_STEPS, signals=height), 17, 6),
    "Ant as a MujocoTask": (Ant(), 105, 8),
}


class Seconds(NamedTuple):
    whole: float
    later_batches: float


def timed(name, batches, conditions):
    task, inputs, outputs = TASKS[name]
    torch.manual_seed(0)
    hidden = [torch.nn.Linear(inputs, 64), torch.nn.Tanh(), torch.nn.Linear(64, 64), torch.nn.Tanh()]
    network = torch.nn.Sequential(*hidden, torch.nn.Linear(64, outputs))
    # The first evaluation of a process also pays for imports.
    evaluate(network, task, episodes=1, conditions=CONDITIONS)
    judged = {}

    def note_time(episode):
        judged.setdefault(episode.number // WIDTH, time.process_time())

    started = time.process_time()
    evaluate(network, task, rules=[note_time], episodes=batches * WIDTH, conditions=conditions, threads=1)
    # The spot check runs between the first batch and the second.
    return Seconds(time.process_time() - started, judged[batches - 1] - judged[1])


def summary(ratios):
    return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def main(batches, rounds):
    print(f"| speed with five conditions | later batches | all {batches * WIDTH} episodes |\n|---|--:|--:|")
    for name in TASKS:
        with ProcessPoolExecutor(2) as pool:
            pairs = [list(pool.map(timed, [name] * 2, [batches] * 2, [None, CONDITIONS])) for _ in range(rounds)]
        later = summary([plain.later_batches / varied.later_batches for plain, varied in pairs])
        whole = summary([plain.whole / varied.whole for plain, varied in pairs])
        print(f"| {name} | {later} | {whole} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=4, help="at least 3")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    main(arguments.batches, arguments.rounds)
