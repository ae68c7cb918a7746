import pytest
from metaworld.policies import ENV_POLICY_MAP

from pytest_policyeval import GymTask, PerEpisode


def task(name):
    # Meta-World ignores reset's seed and fixes the layout as the environment is made. With seed=None it draws that from
    # numpy's global generator, which holds the episode's seed. A number here would give every episode the same start.
    env_id, keywords = "Meta-World/goal_observable", {"env_name": name, "seed": None}
    return GymTask(env_id, env_kwargs=keywords, endings=lambda env, info: {"solved": info["success"]})


TASKS = {name: task(name) for name in ("reach-v3", "pick-place-v3", "door-open-v3")}
EXPERTS = {name: PerEpisode(lambda _, name=name: ENV_POLICY_MAP[name]().get_action) for name in TASKS}
pytestmark = pytest.mark.policyeval(task=TASKS, policy=EXPERTS, episodes=20, batch=4)


@pytest.mark.success_rule
def test_solves(episode):
    episode.check("solved in time", episode.ended_by("solved"))


def test_good_enough(evaluation):
    evaluation.require_success(0.8)
