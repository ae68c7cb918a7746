"""The speed of an evaluation with five conditions, as a share of its speed with none.

The two take turns, and are timed in processor time. The trials that check each condition's effect are included.
"""

import argparse
import time
import warnings
from statistics import median

import torch
from contenders import STEPS, endless, gym_env

from pytest_policyeval import GymTask, evaluate, vary

CONDITIONS = {
    "push": vary.Push("torso", 0, 30),
    "friction": vary.Friction(0.5, 1.2),
    "payload": vary.Payload("torso", 0, 1),
    "strength": vary.MotorStrength(0.8, 1.2),
    "latency": vary.ActionDelay(0, 2),
}


def processor_seconds(network, task, episodes, conditions):
    started = time.process_time()
    evaluate(network, task, episodes=episodes, conditions=conditions, threads=1)
    return time.process_time() - started


def main(episodes, rounds):
    print("| task | speed with five conditions | in each round |\n|---|--:|--:|")
    for name in ("HalfCheetah", "Ant"):
        env = gym_env(name)
        torch.manual_seed(0)
        layers = [torch.nn.Linear(*env.observation_space.shape, 64), torch.nn.Tanh()]
        layers += [torch.nn.Linear(64, 64), torch.nn.Tanh(), torch.nn.Linear(64, *env.action_space.shape)]
        network = torch.nn.Sequential(*layers)
        tasks = {"MujocoTask": endless(name)[0], "GymTask": GymTask(lambda name=name: gym_env(name))}
        for kind, task in tasks.items():
            # The first evaluation of a process also pays for imports.
            processor_seconds(network, task, 1, CONDITIONS)
            ratios = [
                processor_seconds(network, task, episodes, None)
                / processor_seconds(network, task, episodes, CONDITIONS)
                for _ in range(rounds)
            ]
            each = " ".join(f"{ratio:.2f}" for ratio in ratios)
            print(f"| {name}, {STEPS[name]} steps, as a {kind} | {median(ratios):.2f} | {each} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    main(arguments.episodes, arguments.rounds)
