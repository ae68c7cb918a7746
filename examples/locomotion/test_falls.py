import pytest
from quadruped import Walk

from pytest_policyeval import vary

CONDITIONS = {
    "push": vary.Push("trunk", 0, 70),
    "friction": vary.Friction(0.5, 1.2),
    "payload": vary.Payload("trunk", 0, 6),
    "delay": vary.ActionDelay(0, 3),
}

pytestmark = pytest.mark.policyeval(task=Walk(), conditions=CONDITIONS, episodes=64, cases="falls.json")


@pytest.mark.success_rule
def test_walks(episode):
    episode.check("stayed up", episode.survived)
    episode.metric("upright", episode.trace["upright"].min(), better="higher")


def test_nothing_makes_it_fall(evaluation):
    evaluation.search(budget=1024, guide="upright").require_none()
