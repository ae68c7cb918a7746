"""A task with conditions whose success at each value can be counted by hand."""

import numpy as np
from toys import Counter

from pytest_policyeval import GymTask, vary


class Lift(Counter):
    """In its one step, it earns the seed's last two digits, plus 20 times the action, minus the size of the load.

    Sand adds 10 to the load, and `extra` adds itself. A load of 1,000 or more blows the simulation up.
    """

    def outcome(self, action):
        load = abs(self.conditions["load"]) + self.conditions.get("extra", 0)
        load += 10 * (self.conditions.get("ground") == "sand")
        reward = self.episode_seed % 100 + 20 * float(action[0]) - load
        return reward if load < 1000 else np.nan, False, True, {}


def configure(env, conditions):
    env.unwrapped.conditions = dict(conditions)


def lifted(episode):
    episode.check("lifted", episode.total_reward >= 0)


def weak(observation):
    """Of 100 episodes, it succeeds in 100 minus the load."""
    return np.zeros((len(observation), 1))


def strong(observation):
    """It takes a load of 20 more."""
    return np.ones((len(observation), 1))


LIFT = GymTask(Lift, configure=configure)
LOAD = {"load": vary.Real(0, 10, unit="kg")}
ALL_THREE = LOAD | {"extra": vary.Integer(0, 4), "ground": vary.Choice(["stone", "sand"])}

MARKED = """
import pytest
from sweep_toys import *

pytestmark = pytest.mark.policyeval(task=LIFT, policy="sweep_toys:weak", conditions=ALL_THREE, episodes=20, batch=20)

@pytest.mark.success_rule
def test_lifts(episode):
    lifted(episode)
"""
