import pytest
from quadruped import Walk

from pytest_policyeval import vary

CONDITIONS = {
    "push": vary.Push("trunk", 0, 70),  # newtons, for 0.2 s
    "friction": vary.Friction(0.5, 1.2),  # times the model's
    "payload": vary.Payload("trunk", 0, 6),  # kilograms
    "delay": vary.ActionDelay(0, 3),  # control steps of 20 ms
}

pytestmark = pytest.mark.policyeval(task=Walk(), conditions=CONDITIONS, episodes=64)


@pytest.mark.success_rule
def test_walks(episode):
    episode.check("stayed up", episode.survived)
    episode.check("went 1.5 m", episode.final["distance"] > 1.5)


def test_all_conditions_together(evaluation):
    evaluation.require_success(0.9)


def test_takes_a_push(evaluation):
    sweep = evaluation.sweep("push", [0, 20, 40, 55, 70, 85, 100, 120, 140])
    sweep.require_success(0.9, within=(0, 70))
    sweep.require_not_worse(optional=True)


def test_walks_on_ice(evaluation):
    sweep = evaluation.sweep("friction", [0.02, 0.05, 0.1, 0.3, 0.5, 0.75, 1, 1.2])
    sweep.require_success(0.9, within=(0.5, 1.2))


def test_carries_a_load(evaluation):
    sweep = evaluation.sweep("payload", range(0, 22, 3))
    sweep.require_success(0.9, within=(0, 6))


def test_copes_with_delay(evaluation):
    sweep = evaluation.sweep("delay", range(9))
    sweep.require_success(0.9, within=(0, 3))
