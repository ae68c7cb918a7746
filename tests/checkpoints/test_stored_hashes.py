"""A stored baseline is refused wherever its rule or task has changed, or else says what it could not check."""

import runpy
import shutil
import sys
import time
import warnings
from collections import defaultdict
from dataclasses import InitVar, dataclass
from functools import wraps
from importlib import import_module
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from harness import SUPPORT
from scipy.interpolate import interp1d
from training_runs import MARKED, Reach, reaches

from pytest_policyeval import GymTask, PolicyEvalError, evaluate


def notices_after(make, old, new):
    """Store a run of `make(old)`, and return the notices of `make(new)` against it."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for value, options in ((old, {"out": "main"}), (new, {"compare": "main/report.json"})):
            given = {"task": Reach(), "rules": [reaches]} | make(value)
            evaluate("noop", episodes=2, batch=2, record=0, spot_check=False, **given, **options)
    return " ".join(str(each.message) for each in caught if "could be checked" in str(each.message))


def above(limit):
    def is_above(episode):
        assert episode.total_reward > limit

    return is_above


def below(limit):
    def is_below(episode):
        assert episode.total_reward < limit

    return is_below


def by_default(limit):
    def is_above(episode, limit=limit):
        assert episode.total_reward > limit

    return is_above


class Judge:
    def __init__(self, limit):
        self.limit = limit
        self.itself = self.is_above

    def is_above(self, episode):
        assert episode.total_reward > self.limit


class Configured(Reach):
    def __init__(self, config):
        self.config = config


def made_here(wind):
    class Windy(Reach):
        def reward(self, sim):
            return super().reward(sim) - wind

    return Windy()


class Env(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, config=None, forgotten=None):
        self.config = config

    def reset(self, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), 1.0, True, False, {}


def registered(**keywords):
    gymnasium.registry.pop("Configured-v0", None)
    gymnasium.register("Configured-v0", Env, kwargs=keywords, max_episode_steps=2)
    return {"task": GymTask("Configured-v0")}


class Slotted:
    __slots__ = ("limit",)

    def __init__(self, limit):
        self.limit = limit


def limits_made_here(value=0, inner=0):
    class Limits:
        limit = value

    class Inner:
        limit = 0

    Limits.inner, Inner.limit = Inner, inner

    def is_above(episode):
        assert episode.total_reward > Limits.limit + Limits.inner.limit

    return {"rules": [is_above]}


@dataclass(slots=True)
class Slim(Reach):
    wind: float


@dataclass
class Derived:
    given: InitVar[float]

    def __post_init__(self, given):
        self.limit = 2 * given


def with_margin(rule, margin):
    @wraps(rule)
    def wrapper(episode):
        assert episode.total_reward > margin
        rule(episode)

    return wrapper


def with_a_property(wind):
    class Windy(Reach):
        @property
        def wind(self):
            return wind

    return Windy()


def reduced_by(reduce):
    def is_above(episode):
        assert reduce([episode.total_reward]) > -9

    return is_above


def copied_from_a_class(wind=0, gain=0):
    class Config:
        pass

    Config.wind, Config.gains = wind, {"hip": gain}

    class Applies(Reach):
        def reward(self, sim):
            self.air, self.gains = SimpleNamespace(), {}
            self.air.wind = Config.wind
            self.gains.update(Config.gains)
            return super().reward(sim)

    return {"task": Applies()}


floor = 0


def with_a_module_floor(value):
    globals()["floor"] = value

    def is_above(episode):
        assert episode.total_reward > floor + max(floor for floor in (0, -1))

    return {"rules": [is_above]}


CHANGES = {
    "a module's name that a comprehension also uses": with_a_module_floor,
    "a setting that is copied under its name": copied_from_a_class,
    "a dict that is copied under its name": lambda x: copied_from_a_class(gain=x),
    "a slot": lambda x: {"task": Configured(Slotted(x))},
    "an attribute of a class from a factory": limits_made_here,
    "an attribute of an inner class": lambda x: limits_made_here(inner=x),
    "a slot of the task": lambda x: {"task": Slim(x)},
    "an attribute that is no field": lambda x: {"task": Configured(Derived(x))},
    "a dict's default": lambda x: {"task": Configured(defaultdict(lambda: x))},
    "a decorator's argument": lambda x: {"rules": [with_margin(reaches, x)]},
    "a property's closure": lambda x: {"task": with_a_property(x)},
    "a library's function": lambda x: {"rules": [reduced_by({-2: np.min, -3: np.max}[x])]},
    "a name with slashes": lambda x: {"task": Configured(f"/leg{x}/force")},
    "the first of two values with one name": lambda x: {"rules": [above(x), below(9)]},
    "a default": lambda x: {"rules": [by_default(x)]},
    "a method's object": lambda x: {"rules": [Judge(x).is_above]},
    "a deep setting": lambda x: {"task": Configured({"a": {"b": {"c": {"d": {("e", x): 1}}}}})},
    "a class's closure": lambda x: {"task": made_here(x)},
    "a factory's default": lambda x: {"task": GymTask(lambda x=x: Env(forgotten=x), max_steps=2)},
    "a registered dict": lambda x: registered(forgotten={"wind": x}),
    "a registered object": lambda x: registered(config=SimpleNamespace(wind=np.array([x]), log=object())),
}


@pytest.mark.parametrize("make", CHANGES.values(), ids=CHANGES)
def test_a_change_is_refused_and_no_change_is_not(make):
    assert notices_after(make, -2, -2) == ""
    with pytest.raises(PolicyEvalError, match=r"changed in parameters"):
        notices_after(make, -2, -3)


@pytest.mark.parametrize(
    "read",
    ["limits.rough.LEAST", "least()", "least_in(limits.rough)", 'getattr(limits.rough, "LEAST")'],
)
def test_a_change_in_a_module_of_settings_is_refused(tmp_path, monkeypatch, read):
    # The folder has no __init__.py.
    (tmp_path / "limits").mkdir()
    (tmp_path / "limits" / "rough.py").write_text("LEAST = 0")
    lines = ["import limits.rough", "def least_in(module): return module.LEAST"]
    lines += ["def least():", "    import limits.rough", "    return limits.rough.LEAST"]
    (tmp_path / "judging.py").write_text("\n".join([*lines, f"def is_above(e): assert e.total_reward > {read}"]))
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("limits", "limits.rough", "judging"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    judging = import_module("judging")

    def make(least):
        judging.limits.rough.LEAST = least
        return {"rules": [judging.is_above]}

    assert notices_after(make, -2, -2) == ""
    with pytest.raises(PolicyEvalError, match=r"changed in parameters"):
        notices_after(make, -2, -3)


def test_a_counter_in_a_class_is_named_and_an_attribute_that_nothing_reads_is_no_change():
    class Tally:
        calls = 0

    def counts(episode):
        Tally.calls += 1

    def make(started):
        Tally.started = started
        return {"rules": [counts]}

    assert "Tally.calls, which the code changes" in notices_after(make, "Monday", "Tuesday")


def test_a_path_may_have_other_folders():
    assert notices_after(lambda folder: {"task": Configured(f"/{folder}/robot.xml")}, "laptop", "cluster") == ""


@pytest.mark.filterwarnings("ignore:.*acted alike")
def test_a_run_may_start_in_another_folder(tmp_path, monkeypatch):
    (tmp_path / "tests").mkdir()
    file = tmp_path / "tests" / "judging.py"
    file.write_text("import os\nHERE = os.path.dirname(__file__)\ndef finds(episode): assert os.path.isdir(HERE)")
    given = {"task": Reach(), "rules": [runpy.run_path(str(file))["finds"]], "episodes": 2, "record": 0}
    monkeypatch.chdir(tmp_path)
    evaluate("noop", out="main", **given)
    monkeypatch.chdir("tests")
    assert evaluate("noop", compare="../main/report.json", **given).baseline.success.count == 2


def typed_at_a_prompt(limit):
    namespace = {}
    exec(f"def is_above(episode): assert episode.total_reward > {limit}", namespace)
    return {"rules": [namespace["is_above"]]}


def test_a_class_from_a_file_that_was_run_by_its_path_is_read_by_its_methods(tmp_path):
    def make(scale):
        file = tmp_path / f"task{scale}.py"
        lines = ["from training_runs import Reach", "class Scaled(Reach):", "    def observe(self, sim):"]
        file.write_text("\n".join([*lines, f"        return {scale} * super().observe(sim)"]))
        return {"task": runpy.run_path(str(file))["Scaled"]()}

    assert "in the task, the source of Scaled" in notices_after(make, 2, 2)
    with pytest.raises(PolicyEvalError, match=r"changed in code \(observe\)"):
        notices_after(make, 2, 3)


def timed_env():
    env = Env()
    env.made = time.perf_counter_ns()
    return env


@pytest.mark.parametrize(
    ("make", "notice"),
    [
        (typed_at_a_prompt, "in the rules, the source of is_above"),
        (lambda x: {"task": Configured(interp1d([0, 1], [0, x]))}, "in the task, the content of its interp1d"),
        (lambda x: {"task": GymTask(timed_env, max_steps=2)}, "in the task, made, which differs each time"),
    ],
)
def test_what_cannot_be_hashed_is_named(make, notice):
    assert notice in notices_after(make, -2, -3)


IN_A_CLASS = """
class TestReach:
    test_distance = 0.4

    @pytest.mark.success_rule
    def test_is_far(self, episode):
        assert episode.total_reward > self.test_distance
"""


def test_an_attribute_that_is_named_like_a_test_counts(project):
    shutil.copy(SUPPORT / "training_runs.py", project.path)
    marker = MARKED.partition("pytestmark = ")[2].splitlines()[0]
    head = MARKED.partition("pytestmark")[0] + f"@{marker}"
    project.write("old.pt", "0.9")
    project.write("test_a.py", head + IN_A_CLASS)
    assert project.run("--policy=old.pt", "--policy-out=main").code == 0
    project.write("test_a.py", head + IN_A_CLASS.replace("0.4", "0.25"))
    run = project.run("--policy=old.pt", "--compare=main/report.json")
    assert (run.code, run.says("test_distance from 0.4 to 0.25")) == (2, True)
