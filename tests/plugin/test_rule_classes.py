"""A rule in a class, under a marker outside it, judges as it does in its own tests, or the run is refused."""

import shutil

import pytest
from harness import SUPPORT, slow

HEAD = """
import os
import pytest
from ramp import Constant, Ramp
from pytest_policyeval import vary

load = vary.Real(0, 0.1, nominal=0)
pytestmark = pytest.mark.policyeval(task=Ramp(0.0), episodes=20, batch=10, load=Constant, conditions={"load": load})

class Settings(dict):
    __getattr__ = dict.__getitem__

LIMITS = Settings()

class TestRules:
    least = -9

    @pytest.mark.success_rule
    def test_climbs(self, episode):
        episode.check("climbed", episode.total_reward >= self.limit())

    def limit(self):
        return LIMITS.get("reward", self.least)
"""
SETUP = """
    @classmethod
    def setup_class(cls):
        cls.least = 0
"""
TEARDOWN = """
    @classmethod
    def setup_class(cls):
        LIMITS["reward"] = 0

    @classmethod
    def teardown_class(cls):
        LIMITS.clear()
"""
FIXTURE = """
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def strict(cls):
        cls.least = 0
        yield
        cls.least = -9
"""
UNRELATED = """
    @classmethod
    def setup_class(cls):
        os.environ["TRACKER"] = "offline"
        os.mkdir("made once")

    @classmethod
    def teardown_class(cls):
        del os.environ["TRACKER"]
"""
GATE = """
def test_gate(evaluation):
    evaluation.require_success(0.9)
"""
SWEEP = """
def test_sweep(evaluation):
    evaluation.sweep("load", [0, 1]).require_success(0.5, within=(0, 1))
"""


@pytest.fixture
def run(project):
    """Run a module on a policy of strength 0, which fails every episode if the limit is 0, and none if it is -9."""
    shutil.copy(SUPPORT / "ramp.py", project.path)
    project.write("weak.pt", "0")

    def run(*parts, flags=()):
        project.write("test_a.py", HEAD + "".join(parts))
        return project.run("--policy=weak.pt", *flags)

    return run


@pytest.mark.parametrize("setup", [slow(SETUP), TEARDOWN, FIXTURE], ids=["setup", "teardown", "fixture"])
def test_a_gate_may_follow_the_class(run, project, setup):
    assert run(setup, GATE).code == 1
    assert project.evaluation()["result"]["succeeded"] == 0


@pytest.mark.parametrize("selection", [["-k", "gate"], ["test_a.py::test_gate"], ["--lf"]], ids=["-k", "id", "--lf"])
def test_a_class_that_is_not_selected_is_set_up_for_one_item(run, project, selection):
    if "--lf" in selection:
        run(SETUP, GATE)
    alone = run(SETUP, GATE, flags=selection)
    assert (alone.code, alone.says("1 failed", "1 missed")) == (1, True)
    assert project.evaluation()["result"]["succeeded"] == 0


def test_a_setting_in_a_librarys_object_cannot_come_after_the_episodes(run):
    setup = """
    @classmethod
    def setup_class(cls):
        ARGUMENTS.reward = 0

    def limit(self):
        return ARGUMENTS.reward

import optparse
ARGUMENTS = optparse.Values({"reward": -9})
"""
    early = run(setup, GATE, flags=["--policy-early-stop"])
    assert (early.code, early.says("it reads reward, which TestRules has not set up")) == (2, True)


@pytest.mark.parametrize("setup", [TEARDOWN, slow(FIXTURE)], ids=["teardown", "fixture"])
def test_no_episode_is_judged_after_the_teardown(run, setup):
    late = run(setup, SWEEP)
    assert (late.code, late.says("which TestRules has torn down")) == (2, True)


@pytest.mark.slow
def test_a_setup_that_is_not_undone_serves_later_episodes(run):
    late = run(SETUP, SWEEP)
    assert (late.code, late.says("FAILED", "test_sweep")) == (1, True)


@pytest.mark.parametrize("flags", [[], slow(["-k", "gate"])])
def test_a_setup_of_what_the_rule_does_not_read_is_left_to_pytest(run, flags):
    another = """
class TestWithNoSetup:
    @pytest.mark.success_rule
    def test_lasts(self, episode):
        assert episode.survived
"""
    assert run(UNRELATED, another, GATE, SWEEP, flags=flags).code == 0


def test_a_deselected_class_is_set_up_once_for_several_tasks(run, project):
    another = """
    def test_selected_beside_the_gate(self):
        pass

class TestWithNoSetup:
    @pytest.mark.success_rule
    def test_lasts(self, episode):
        assert episode.survived
"""
    head = HEAD.replace("task=Ramp(0.0)", "task={'easy': Ramp(0.0), 'hard': Ramp(0.05)}")
    project.write("test_a.py", head + UNRELATED + another + GATE)
    selected = project.run("--policy=weak.pt", "-k", "gate")
    assert (selected.code, selected.says("7 passed")) == (0, True)


def test_a_fixture_in_conftest_may_be_the_setup(run, project):
    fixture = """
    import pytest

    @pytest.fixture(scope="class", autouse=True)
    def strict(request):
        if request.cls:
            request.cls.least = 0
    """
    project.write("conftest.py", fixture)
    assert run(GATE, flags=["-k", "gate"]).code == 1
    assert project.evaluation()["result"]["succeeded"] == 0


BY_A_GATE = """
def test_lenient(evaluation, monkeypatch):
    monkeypatch.setattr(TestRules, "least", -5)
    evaluation.require_success(0.9)
"""
BY_ANOTHER_CLASS = """
class TestLenient:
    @classmethod
    def setup_class(cls):
        TestRules.least = -5

    def test_gate(self, evaluation):
        evaluation.require_success(0.9)
"""


@pytest.mark.parametrize("change", [slow(BY_A_GATE), BY_ANOTHER_CLASS], ids=["gate", "class"])
def test_only_its_own_class_may_change_what_a_rule_reads(run, change):
    changed = run(SETUP, change)
    assert (changed.code, changed.says("TestRules.least was 0, and is now -5")) == (2, True)


# In each of these the rule's limit or the task's load makes every episode fail, and without the setup none would.
HIDDEN_SETUPS = {
    "base class": """
class Strict:
    @classmethod
    def setup_class(cls):
        cls.least = 0

class TestRules(Strict, Rules):
    @classmethod
    def setup_class(cls):
        super().setup_class()
""",
    "task": """
class TestRules(Rules):
    @classmethod
    def setup_class(cls):
        TASK.steepness = 100
""",
    "method": """
class TestRules(Rules):
    @classmethod
    def setup_class(cls):
        BAR.lift()
""",
    "computed name": """
class TestRules(Rules):
    @classmethod
    def setup_class(cls):
        for name, value in json.loads(Path("limits.json").read_text()).items():
            setattr(cls, name, value)
""",
    "variable": """
class TestRules(Rules):
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def strict(cls):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("LEAST", "0")
            yield
""",
    "item": """
class TestRules(Rules):
    @classmethod
    def setup_class(cls):
        cls.patch = pytest.MonkeyPatch()
        cls.patch.setitem(LIMITS, "reward", 0)

    @classmethod
    def teardown_class(cls):
        cls.patch.undo()
""",
    "new attribute": """
class TestRules(Rules):
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def strict(cls):
        with mock.patch.object(cls, "extra", 0, create=True):
            yield
""",
    "fixture of a fixture": """
@pytest.fixture(scope="class")
def lifted():
    with mock.patch.object(BAR, "height", 0):
        yield

class TestRules(Rules):
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def strict(cls, lifted):
        pass
""",
    "new attribute of the task": """
class TestRules(Rules):
    @classmethod
    def setup_class(cls):
        TASK.wind = 100
""",
    "set": """
class TestRules(Rules):
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def strict(cls):
        with mock.patch(f"{__name__}.ENDINGS", {"fell"}):
            yield
""",
    "argument": """
class TestRules(Rules):
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def strict(cls):
        with mock.patch.object(ARGUMENTS, "reward", 0):
            yield
""",
    "overridden fixture": """
@pytest.fixture
def height():
    return -9

@pytest.fixture(autouse=True)
def lifted(height, monkeypatch):
    monkeypatch.setattr(BAR, "height", height)

class TestRules(Rules):
    @pytest.fixture
    def height(self):
        return 0
""",
    "for each test": """
@pytest.fixture
def lifted(monkeypatch):
    monkeypatch.setattr(BAR, "height", 0)

@pytest.mark.usefixtures("lifted")
class TestRules(Rules):
    pass
""",
}
UNDONE = [
    "variable",
    "item",
    "new attribute",
    "fixture of a fixture",
    "set",
    "argument",
    "overridden fixture",
    "for each test",
]
RULES = """
import argparse, json, os
from pathlib import Path
from unittest import mock
import pytest
from ramp import Constant, Ramp
from pytest_policyeval import vary

class Bar:
    height = -9

    def lift(self):
        self.height = 0

    def is_cleared_by(self, reward):
        return reward >= self.height

class Windy(Ramp):
    def reward(self, sim):
        return super().reward(sim) - getattr(self, "wind", 0)

TASK, BAR, LIMITS, ENDINGS, ARGUMENTS = Windy(0.0), Bar(), {}, {"time limit"}, argparse.Namespace(reward=-9)
load = vary.Real(0, 0.1, nominal=0)
pytestmark = pytest.mark.policyeval(task=TASK, episodes=20, batch=10, load=Constant, conditions={"load": load})

class Rules:
    least = -9

    @pytest.mark.success_rule
    def test_climbs(self, episode):
        limits = [self.least, getattr(self, "extra", -9), LIMITS.get("reward", -9), float(os.getenv("LEAST", -9))]
        assert episode.total_reward >= max(limits) and BAR.is_cleared_by(episode.total_reward) and episode.seed >= 0
        assert episode.total_reward >= ARGUMENTS.reward and episode.ending in ENDINGS and episode.final["x"] < 9
"""


@pytest.fixture
def run_rules(run, project):
    project.write("limits.json", '{"least": 0}')

    def run_rules(*parts, flags=()):
        project.write("test_a.py", RULES + "".join(parts))
        return project.run("--policy=weak.pt", *flags)

    return run_rules


def only(quick, names):
    return [name if name in quick else slow(name) for name in names]


@pytest.mark.parametrize("setup", only(["variable", "for each test"], HIDDEN_SETUPS))
def test_a_gate_reads_what_was_judged_with_the_setup(run_rules, project, setup):
    assert run_rules(HIDDEN_SETUPS[setup], GATE).code == 1
    assert project.evaluation()["result"]["succeeded"] == 0


@pytest.mark.parametrize("setup", only(["base class", "overridden fixture"], HIDDEN_SETUPS))
def test_a_gate_alone_is_right_if_the_setup_lasts_and_refused_if_not(run_rules, project, setup):
    alone = run_rules(HIDDEN_SETUPS[setup], GATE, flags=["-k", "gate"])
    if setup in UNDONE:
        assert (alone.code, alone.says("the marker to that class")) == (2, True)
    else:
        assert (alone.code, project.evaluation()["result"]["succeeded"]) == (1, 0)


@pytest.mark.parametrize("setup", only(["task", "new attribute"], HIDDEN_SETUPS))
def test_a_setup_that_comes_after_the_episodes_is_refused(run_rules, setup):
    early = run_rules(HIDDEN_SETUPS[setup], flags=["--require-success=50%", "--policy-early-stop"])
    assert (early.code, early.says("the marker to that class")) == (2, True)


@pytest.mark.parametrize("setup", only(["item"], UNDONE))
def test_no_episode_is_judged_after_a_patch_is_undone(run_rules, setup):
    late = run_rules(HIDDEN_SETUPS[setup], SWEEP)
    assert (late.code, late.says("the marker to that class")) == (2, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [["-n2", "--dist=loadscope"], pytest.param(["--policy-ray=local"], marks=pytest.mark.ray)],
    ids=["xdist", "ray"],
)
def test_a_worker_that_lacks_the_setup_gives_no_pass(run_rules, project, flags):
    spread = run_rules(HIDDEN_SETUPS["task"], GATE, flags=flags)
    if spread.code == 1:
        # The worker with the class took every batch.
        assert project.evaluation()["result"]["succeeded"] == 0
    else:
        assert (spread.code, spread.says("the marker to that class")) == (2, True)


@pytest.mark.parametrize("flags", [[], slow(["-k", "gate"])])
def test_a_fixture_cannot_set_up_self_for_a_rule(run_rules, flags):
    tests = """
@pytest.fixture(autouse=True)
def strict(request):
    if request.instance:
        request.instance.least = 0

class TestRules(Rules):
    pass
"""
    refused = run_rules(tests, GATE, flags=flags)
    assert (refused.code, refused.says("least", "class attribute")) == (2, True)


@pytest.mark.parametrize(
    "flags", [[], slow(["--policy-early-stop"]), slow(["-k", "gate"]), slow(["-n2", "-k", "gate"])]
)
def test_setups_that_only_share_a_name_with_what_is_read_are_allowed(run_rules, flags):
    tests = """
@pytest.fixture(scope="class")
def tracker():
    yield "offline"

class TestFirst(Rules):
    pass

@pytest.mark.usefixtures("tracker")
class TestSecond(Rules):
    @classmethod
    def setup_class(cls):
        cls.seed = cls.x = 3
        os.environ["TRACKER"] = "offline"
"""
    assert run_rules(tests, "def test_gate(evaluation): evaluation.require_success(0.5)", flags=flags).code == 0
