"""Code that holds the original MujocoTask reads the copy that runs."""

import dataclasses
import threading
from functools import partial

import numpy as np
import pytest
from toys import Slider

from pytest_policyeval import PerEpisode, evaluate

REACH = """
import pytest
from toys import Slider

class Reach(Slider):
    def __init__(self):
        self.goal = 0.55
        self.terms = {"miss": lambda sim: abs(sim.qpos[:, 0] - self.goal)}

    def reset(self, sim):
        sim.qpos[:] = sim.rng.uniform(-0.01, 0.01, 1)
        self.goal = sim.rng.uniform(1, 2, 1)[:, 0]

    def signals(self, sim):
        return {"x": sim.qpos[:, 0]} | {name: term(sim) for name, term in self.terms.items()}

TASK = Reach()
pytestmark = pytest.mark.policyeval(task={"renamed": TASK})
"""
# A full push moves the block by 0.55 m, which is the default goal and at least 0.44 m short of any real one.
RULES = {
    "closure": 'episode.check("near", episode.final["miss"] < 0.1)',
    "global": 'episode.check("near", abs(episode.final["x"] - TASK.goal).min() < 0.1)',
}


@pytest.mark.parametrize("rule", RULES)
def test_the_default_goal_is_never_read(project, rule):
    project.write("test_a.py", REACH, f"@pytest.mark.success_rule\ndef test_near(episode):\n    {RULES[rule]}")
    run = project.run("--policy=toys:solves_100")
    assert [row["success"] for row in project.rows()] == ["false"] * 100
    replay = project.run(*next(words for words in run.commands() if "episode-" in words[0] and "--pdb" not in words))
    assert replay.code == 1
    assert replay.says("missed 'near'")


def goals(count):
    return [np.random.default_rng(seed).uniform(1, 2) for seed in range(count)]


class Goal:
    """A part of a task, with a closure over itself."""

    def __init__(self):
        self.value = 0.0
        self.read = lambda: self.value


class Reader:
    def __init__(self, goal):
        self.goal = goal

    def read(self):
        return self.goal.value


def through_an_object(goal):
    reader = Reader(goal)
    return lambda: reader.read()


def through_a_function(goal):
    def inner():
        return goal.value

    return lambda: inner()


@pytest.mark.parametrize(
    "reader",
    [
        lambda goal: goal.read,
        lambda goal: lambda goal=goal: goal.value,
        lambda goal: partial(lambda scale: scale * goal.value, 1),
        through_an_object,
        through_a_function,
    ],
    ids=["own closure", "default", "partial", "through an object", "through a function"],
)
def test_a_function_that_holds_a_part_of_the_task(reader):
    class Task(Slider):
        def __init__(self):
            self.goal = Goal()
            self.read = reader(self.goal)

        def reset(self, sim):
            self.goal.value = sim.rng.uniform(1, 2)

        def reward(self, sim):
            return self.read() / 10

    task = Task()
    assert [row.total_reward for row in evaluate("noop", task, episodes=5, batch=2).episodes] == pytest.approx(goals(5))
    assert task.goal.value == task.read() == 0


class Drawn(Slider):
    goal = 0.0

    def reset(self, sim):
        super().reset(sim)
        self.goal = np.array(goals(max(sim.seeds) + 1))[list(sim.seeds)]


def test_a_policy_reads_the_task_that_runs_and_the_task_is_left_as_it_was():
    task, seen = Drawn(), []

    def expert(observation):
        seen.append(task.goal)
        return np.zeros((2, 1))

    evaluate(expert, task, episodes=4, batch=2)
    assert [*seen[0], *seen[-1]] == goals(4)
    assert vars(task) == {}


def test_so_does_a_policy_that_is_given_the_task():
    def make(task):
        return lambda observation: task.goal - 1

    rule = [lambda episode: episode.metric("v", episode.final["v"])]
    rows = evaluate(PerEpisode(make), Drawn(), rules=rule, episodes=3, batch=1).episodes
    assert [row.metrics["v"] + 1 for row in rows] == pytest.approx(goals(3))


def test_the_task_is_left_as_it_was_after_an_error():
    task = Drawn()
    with pytest.raises(Exception, match="ZeroDivisionError"):
        evaluate(lambda observation: 1 / 0, task, episodes=2)
    assert vars(task) == {}


class Worn(Slider):
    def reward(self, sim):
        self.state["wear"] += 1
        return float(self.state["wear"])


@dataclasses.dataclass(slots=True)
class WornInSlots(Worn):
    state: dict


@pytest.mark.parametrize("extra", [threading.Lock(), np, (each for each in ())], ids=["lock", "module", "generator"])
@pytest.mark.parametrize("slots", [False, True])
def test_state_beside_something_that_cannot_be_copied_starts_anew(extra, slots):
    task = WornInSlots({}) if slots else Worn()
    task.state = {"wear": 0, "extra": extra}
    assert [row.total_reward for row in evaluate("noop", task, episodes=3, batch=1).episodes] == [sum(range(11))] * 3


def test_a_closure_over_something_outside_the_task_still_reaches_it():
    log = []

    class Logs(Slider):
        def __init__(self):
            self.note = lambda: log.append(self.seeds)

        def reset(self, sim):
            super().reset(sim)
            self.seeds = sim.seeds
            self.note()

    evaluate("noop", Logs(), episodes=4, batch=2)
    assert log == [(0, 1), (0, 1), (2, 3)], "the spot check replays the first batch"
