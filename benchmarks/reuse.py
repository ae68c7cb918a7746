"""robosuite with reuse=True against its plain loop: `python benchmarks/reuse.py`, where robosuite is installed.

It exits with 1 if we take over 1.3 times as long, or if memory grows from the run's middle to its end.
"""

import argparse
import logging
import sys
import time

import numpy as np
import robosuite

from pytest_policyeval import GymTask, evaluate

HORIZON = 100
MOST_RATIO = 1.3
# One environment takes about 160 MB.
MOST_GROWTH_MB = 80
SETTINGS = {"a hard reset, the default": {}, "a soft reset": {"hard_reset": False, "seed": 0}}


def make(**keywords):
    return robosuite.make(
        "Lift", robots="Panda", horizon=HORIZON, use_camera_obs=False, has_offscreen_renderer=False, **keywords
    )


def towards_the_cube(observation):
    move = np.clip(10 * (observation["cube_pos"] - observation["robot0_eef_pos"]), -1, 1)
    return np.concatenate([move, np.zeros((*move.shape[:-1], 4))], axis=-1)


def plain_loop(episodes, keywords):
    env = make(**keywords)
    for _ in range(episodes):
        observation, done = env.reset(), False
        while not done:
            observation, _, done, _ = env.step(towards_the_cube(observation))
    env.close()


def resident_mb():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * 4096 / 1e6


def ours(episodes, keywords):
    """Return the resident memory after each episode, in MB."""
    memory = []
    task = GymTask(make, env_kwargs=keywords, reuse=True)
    evaluate(towards_the_cube, task, episodes=episodes, rules=lambda _: memory.append(resident_mb()))
    return memory


def timed(function, *arguments):
    started = time.process_time()
    result = function(*arguments)
    return time.process_time() - started, result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=100)
    episodes = parser.parse_args().episodes
    logging.disable(logging.INFO)
    # The first episode compiles robosuite's controllers.
    plain_loop(1, {})
    print("| robosuite's Lift with | plain loop, s | ours, s | ratio | most MB, first half | second half |")
    print("|---|--:|--:|--:|--:|--:|")
    passed = True
    for name, keywords in SETTINGS.items():
        our_seconds, memory = timed(ours, episodes, keywords)
        plain_seconds, _ = timed(plain_loop, episodes, keywords)
        ratio = our_seconds / plain_seconds
        first, second = max(memory[: episodes // 2]), max(memory[episodes // 2 :])
        print(f"| {name} | {plain_seconds:.0f} | {our_seconds:.0f} | {ratio:.2f} | {first:,.0f} | {second:,.0f} |")
        passed &= ratio <= MOST_RATIO and second - first <= MOST_GROWTH_MB
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
