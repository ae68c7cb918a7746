"""A task that every feature can be used on, and whose every episode can be worked out by hand.

A policy is one number, its strength. It succeeds if that is at least the episode's load, which `load_of` adds up.
"""

import gymnasium
import numpy as np
from toys import Counter, Slider

from pytest_policyeval import GymTask

# The first never fails, and the second fails from 40 to 90% of the episodes.
STRONG, WEAK = 1.0, 0.3
STEEPNESS = {"easy": 0.0, "hard": 0.05}
ROUGHNESS = {None: 0.0, "flat": 0.0, "rough": 0.05}
GUSTS = {None: 0.0, "ramp:breeze": 0.01, "ramp:gale": 0.03}


def load_of(seed, task, split, adversary, conditions):
    start = np.random.default_rng(seed).uniform(0, 0.5)
    return start + STEEPNESS[task] + ROUGHNESS[split] + GUSTS[adversary] + sum(conditions)


class Ramp(Slider):
    time_limit = 0.1
    splits = ("flat", "rough")

    def __init__(self, steepness):
        self.steepness = steepness

    def reset(self, sim):
        sim.qpos[:, 0] = sim.rng.uniform(0, 0.5)
        self.load = sim.qpos[:, 0] + self.steepness + ROUGHNESS[sim.split]
        for name in sim.conditions:
            self.load = self.load + sim.conditions[name]

    def disturb(self, sim, action):
        self.load = self.load + action[:, 0]

    def reward(self, sim):
        return sim.ctrl[:, 0] - self.load


class RampEnv(Counter):
    action_space = gymnasium.spaces.Box(-1, 1, (1,), np.float64)

    def __init__(self, steepness, roughness=0.0):
        self.own_load = steepness + roughness
        self.extra_load = 0.0

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        self.load = self.np_random.uniform(0, 0.5) + self.own_load + self.extra_load
        return result

    def outcome(self, action):
        return float(action[0]) - self.load, True, False, {}


def reused_ramp(steepness):
    def configure(env, conditions):
        env.extra_load = sum(conditions.values())

    def disturb(env, action):
        env.load += float(action[0])

    splits = {name: {"roughness": ROUGHNESS[name]} for name in Ramp.splits}
    keywords = {"steepness": steepness}
    return GymTask(RampEnv, env_kwargs=keywords, splits=splits, configure=configure, disturb=disturb, reuse=True)


class Constant:
    """A checkpoint is a file that holds its strength."""

    def __init__(self, file):
        self.strength = float(file.path.read_text())

    def __call__(self, observation):
        return np.full((len(observation), 1), self.strength)


def breeze(observation):
    return np.full((len(observation), 1), GUSTS["ramp:breeze"])


def gale(observation):
    return np.full((len(observation), 1), GUSTS["ramp:gale"])


def climbs(episode):
    episode.check("climbed", episode.total_reward >= 0)
