import pytest

pytestmark = pytest.mark.policyeval(task="CartPole-v1")


@pytest.mark.success_rule
def test_lasts(episode):
    assert episode.survived
