import numpy as np
import pytest


def pick_and_place(observation):
    state, block, goal = observation["observation"], observation["achieved_goal"], observation["desired_goal"]
    to_block, opening = block - state[:, :3], state[:, 9:10] + state[:, 10:11]  # metres, a row for each episode
    beside = np.linalg.norm(to_block[:, :2], axis=1, keepdims=True) > 0.02
    around = np.linalg.norm(to_block, axis=1, keepdims=True) < 0.02
    held = around & (opening < 0.055)  # The block is 0.05 m wide.
    move = np.where(held, goal - block, to_block + beside * [0, 0, 0.06])  # Come from above, not to knock it away.
    return np.hstack([np.clip(10 * move, -1, 1), np.where(around, -1, 1)])


pytestmark = pytest.mark.policyeval(task="gymnasium_robotics:FetchPickAndPlace-v4", policy=pick_and_place, batch=4)


@pytest.mark.success_rule
def test_places(episode):
    episode.check("block at the goal", episode.final["is_success"])


def test_good_enough(evaluation):
    evaluation.require_success(0.9)
