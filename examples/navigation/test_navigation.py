import pytest
from navigation import Navigation, skirt_pillars

pytestmark = pytest.mark.policyeval(task=Navigation(), policy=skirt_pillars, compare="noop", episodes=50)


@pytest.mark.success_rule
def test_arrives(episode):
    episode.check("reached the goal", episode.ended_by("arrived"))
    episode.always("touched nothing", ~episode.trace["bumper"])


def test_good_enough(evaluation):
    evaluation.require_success(0.9)


def test_takes_short_paths(evaluation):
    evaluation.require_metric("spl", at_least=0.9)


def test_beats_doing_nothing(evaluation):
    evaluation.require_better()
    evaluation.require_better(metric="soft_spl")
