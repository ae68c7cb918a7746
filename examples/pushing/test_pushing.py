import pytest
from pushing import Pushing, push_straight

pytestmark = pytest.mark.policyeval(
    task=Pushing(),
    splits=("nominal", "interpolation", "extrapolation"),
    policy=push_straight,
    compare="noop",
    episodes=50,
)


@pytest.mark.success_rule
def test_delivers(episode):
    episode.check("delivered the block", episode.ended_by("delivered"))
    episode.always("left the glass alone", episode.trace["glass shift"] <= 0.002)
    episode.metric("final_distance_m", episode.final["block to goal"], better="lower")


def test_good_enough(evaluation):
    evaluation.require_success(0.3 if evaluation.split == "extrapolation" else 0.9)


def test_gentle(evaluation):
    evaluation.require_metric("max_contact_force_n", at_most=2)  # the mean of the episodes' peaks


def test_good_enough_overall(suite):
    suite.require_success(0.75)


def test_beats_doing_nothing(suite):
    suite.require_better()
    suite.require_better(metric="progress")
