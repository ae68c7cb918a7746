import math

import pytest
from cartpole import CartPole

pytestmark = pytest.mark.policyeval(task=CartPole(), episodes=100)


@pytest.mark.success_rule
def test_balances(episode):
    episode.check("lasted", episode.survived)
    episode.check("pole upright", abs(episode.final["pole angle"]) < math.radians(10))


def test_good_enough(evaluation):
    evaluation.require_success(0.9)


def test_no_regression(evaluation):
    evaluation.require_not_worse()
