"""A task and a policy that the tests of servers run both in process and on a server."""

import numpy as np
from policy_server import array, packed
from toys import Counter

from pytest_policyeval import GymTask, evaluate


class Uneven(Counter):
    """Its episodes last from 2 to 5 steps."""

    def outcome(self, action):
        return float(action[0]), False, self.t == 2 + self.episode_seed % 4, {}


def local(state):
    return np.sin(7 * state[..., :1] + state[..., 1:])


def answer(request, connection):
    return packed(local(array(request["state"])))


def episodes(policy, count=8, **keywords):
    return evaluate(policy, GymTask(Uneven), **{"episodes": count, "batch": count, **keywords}).episodes
