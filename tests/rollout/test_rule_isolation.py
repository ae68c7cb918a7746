"""Nothing that one rule changes reaches the next rule, the row or a later episode."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from toys import Counter, Slider

from pytest_policyeval import GymTask, PolicyEvalError, evaluate


class Holding(Counter):
    def outcome(self, action):
        return 1.0, False, self.t == 3, {"object": np.ones(2), "arm": np.ones(2)}


def test_a_rule_that_subtracts_in_place(project):
    project.write(
        "test_a.py",
        """
        import pytest
        from toys import *
        from pytest_policyeval import GymTask

        class Env(Counter):
            def outcome(self, action):
                return 0.0, False, self.t == 3, {"object": np.ones(2), "arm": np.ones(2)}

        pytestmark = pytest.mark.policyeval(task=GymTask(Env))

        @pytest.mark.success_rule
        def test_holds(episode):
            gap = episode.info["arm"]
            gap -= episode.info["object"]
            episode.check("holding", np.linalg.norm(gap) < 0.1)

        @pytest.mark.success_rule
        def test_home(episode):
            episode.check("arm at home", np.linalg.norm(episode.info["arm"]) < 0.1)
        """,
    )
    project.run("--policy=noop")
    assert [row["success"] for row in project.rows()] == ["false"] * 100


@pytest.mark.parametrize(
    ("make", "numbers"),
    [
        (lambda: [1.0], lambda value: value),
        (lambda: torch.ones(1), lambda value: value),
        (lambda: {"arm": {"joints": np.ones(1)}}, lambda value: value["arm"]["joints"]),
        (lambda: SimpleNamespace(joints=[1.0], lock=threading.Lock()), lambda value: value.joints),
    ],
    ids=["list", "tensor", "nested", "beside a lock"],
)
def test_any_value_in_info(make, numbers):
    class Env(Counter):
        def outcome(self, action):
            return 0.0, False, True, {"value": make()}

    def spoils(episode):
        numbers(episode.info["value"])[0] = 0

    def reads(episode):
        assert numbers(episode.info["value"])[0] == 1

    assert evaluate("noop", GymTask(Env), rules=[spoils, reads], episodes=2).success.count == 2


def test_nested_info_is_kept_as_its_episode_ended():
    shared = {"last": {"step": 0}}

    class Env(Counter):
        def outcome(self, action):
            shared["last"]["step"] = self.t
            return 0.0, False, self.t == self.episode_seed + 1, shared

    def rule(episode):
        assert episode.info["last"]["step"] == episode.seed + 1

    assert evaluate("noop", GymTask(Env), rules=rule, episodes=4).success.count == 4


@pytest.mark.parametrize("task", [Slider(), GymTask("InvertedPendulum-v5", max_steps=5)], ids=["batch", "gymnasium"])
def test_mj_data_and_its_model(task):
    def spoils(episode):
        episode.mj_data.qpos[:] = 99
        episode.mj_data.model.actuator_gear[:] = 0

    def reads(episode):
        assert episode.mj_data.qpos[0] < 9
        assert episode.mj_data.model.actuator_gear.any()

    spoiled = evaluate("random", task, rules=[spoils, reads], episodes=4, batch=2)
    untouched = evaluate("random", task, episodes=4, batch=2)
    assert spoiled.success.count == 4
    assert [row.digest for row in spoiled.episodes] == [row.digest for row in untouched.episodes]


def test_the_episodes_own_attributes():
    def spoils(episode):
        episode.total_reward -= 100
        episode.ending = "fell"
        episode.metric("first", 1)

    def reads(episode):
        assert (episode.total_reward, episode.survived) == (3, True)
        episode.metric("second", 2)

    (row,) = evaluate("noop", GymTask(Holding), rules=[spoils, reads], episodes=1).episodes
    assert (row.success, row.ending, row.metrics["first"], row.metrics["second"]) == (True, "time limit", 1, 2)


def test_an_episode_that_a_rule_keeps_has_its_own_signals_during_and_after_later_batches():
    kept, starts = [], []

    def keeps(episode):
        kept.append(episode)
        if episode.number == 3:
            starts.append(kept[0].final["x"])

    evaluate("noop", Slider(), rules=keeps, episodes=4, batch=2)
    starts.append(kept[1].final["x"])
    assert starts == [np.random.default_rng(seed).uniform(0, 1) for seed in (0, 1)]


def test_a_kept_episode_never_shows_the_state_of_the_next_in_its_environment():
    kept = []
    evaluate("noop", GymTask("HalfCheetah-v5", max_steps=2), rules=kept.append, episodes=4, batch=2)
    with pytest.raises(PolicyEvalError, match="has run another since"):
        _ = kept[0].mj_data
