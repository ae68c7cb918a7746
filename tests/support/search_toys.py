"""A task whose failures, and their causes, can be read off its code."""

import numpy as np
from toys import Slider

from pytest_policyeval import vary

CONDITIONS = {
    "push": vary.Real(0, 100, unit="N"),
    "friction": vary.Real(0.5, 1.2, nominal=1),
    "ground": vary.Choice(["stone", "sand", "ice"]),
    "stairs": vary.Integer(0, 9),
    "wind": vary.Real(-1, 1),
}


class Ledge(Slider):
    """In its one step, it falls with a push above about 90 N and a friction below 0.56, or on 9 stairs of ice.

    Its start, from 0 to 1, moves the first limit by 2 N. An action of 1 mends both. The wind only moves the reward.
    """

    time_limit = 0.1

    def reset(self, sim):
        super().reset(sim)
        self.start = sim.qpos[:, 0].copy()

    def room(self, sim):
        given = sim.conditions
        slipping = np.maximum((89 + 2 * self.start - given["push"]) / 100, given["friction"] - 0.56)
        climbing = np.where(given["ground"] == "ice", (8.5 - given["stairs"]) / 10, 1)
        return np.minimum(slipping, climbing) + sim.ctrl[:, 0]

    def reward(self, sim):
        return self.room(sim) + sim.conditions["wind"] + sim.conditions["stairs"]

    def signals(self, sim):
        return {"room": self.room(sim)}


def stays_on(episode):
    episode.metric("room", episode.final["room"], better="higher")
    episode.check("stayed on", episode.final["room"] >= 0)


def weak(observation):
    return np.zeros((len(observation), 1))


def mended(observation):
    return np.ones((len(observation), 1))


def marked(keywords=""):
    """Return a test file with the task, and more keywords in its marker."""
    return f"""
import pytest
from search_toys import *

pytestmark = pytest.mark.policyeval(
    task=Ledge(), policy="search_toys:weak", conditions=CONDITIONS, episodes=8, {keywords}
)

@pytest.mark.success_rule
def test_stays_on(episode):
    stays_on(episode)
"""
