"""What a task or a rule reads cannot depend on which tests run, or where, without the run being refused."""

import shutil

import pytest
from harness import SUPPORT, slow

HEAD = """
import dataclasses
import pytest
import robot.config
from toys import Slider

@dataclasses.dataclass(slots=True)
class Config:
    wind: float = 0

CONFIG = Config()

class Windy(Slider):
    def substep(self, sim):
        READ
        sim.qfrc_applied[:] = wind

pytestmark = pytest.mark.policyeval(task=Windy(), episodes=8)

@pytest.mark.success_rule
def test_moves(episode):
    episode.check("forward", episode.final["v"] > 0)
"""
DOTTED = "wind = robot.config.WIND"


@pytest.fixture
def windy(project):
    """A project with a folder of settings that has no __init__.py."""
    (project.path / "robot").mkdir()
    project.write("robot/config.py", "WIND = 0")
    return project


@pytest.mark.parametrize(
    ("read", "target"),
    [
        (DOTTED, '"robot.config.WIND"'),
        ("from robot.config import WIND as wind", '"robot.config.WIND"'),
        slow('wind = getattr(robot.config, "WIND")', '"robot.config.WIND"'),
        slow('wind = getattr(robot.config, "wind".upper())', '"robot.config.WIND"'),
        ("wind = CONFIG.wind", 'CONFIG, "wind"'),
    ],
)
def test_a_gate_cannot_vary_a_setting_however_the_task_reaches_it(windy, read, target):
    gate = f"""
    @pytest.mark.parametrize("wind", [0, -5])
    def test_robust(evaluation, monkeypatch, wind):
        monkeypatch.setattr({target}, wind)
        evaluation.require_success(0.9)
    """
    windy.write("test_a.py", HEAD.replace("READ", read), gate)
    run = windy.run("--policy=toys:solves_100")
    assert (run.code, run.says("changed after its episodes ran", "was 0, and is now -5")) == (2, True)


@pytest.mark.parametrize(
    ("settings", "change"), [("{}", "setitem(SETTINGS, 'wind', -5)"), slow("{'wind': 1}", "delitem(SETTINGS, 'wind')")]
)
def test_a_gate_cannot_add_or_remove_a_setting(windy, settings, change):
    gates = f"""
    SETTINGS = {settings}

    def test_calm(evaluation):
        evaluation.require_success(0.9)

    def test_windy(evaluation, monkeypatch):
        monkeypatch.{change}
        evaluation.require_success(0.9)
    """
    windy.write("test_a.py", HEAD.replace("READ", "wind = SETTINGS.get('wind', 0)"), gates)
    run = windy.run("--policy=toys:solves_100")
    assert (run.code, run.says("changed after its episodes ran", "the keys ['wind']")) == (2, True)


STORM = """
def test_calm(evaluation):
    evaluation.require_success(0.9)

@pytest.fixture(scope="SCOPE")
def storm():
    robot.config.WIND = -5
    yield
    robot.config.WIND = 0

@pytest.mark.usefixtures("storm")
class TestInWind:
    def test_that_reads_nothing(self):
        assert robot.config.WIND == -5

    def test_windy(self, evaluation):
        evaluation.require_success(0.9)
"""


@pytest.mark.parametrize("scope", [slow("class"), "module"])
def test_a_fixture_of_some_tests_cannot_vary_the_task_on_a_worker_of_its_own(windy, scope):
    windy.write("test_a.py", HEAD.replace("READ", DOTTED), STORM.replace("SCOPE", scope))
    run = windy.run("--policy=toys:solves_100", "-n2", "--dist=loadscope")
    assert (run.code, run.says("changed after its episodes ran", "robot.config.WIND")) == (2, True)


@pytest.mark.slow
def test_a_fixture_that_a_rule_needs_may_change_the_task_wherever_it_is_first_set_up(windy):
    tests = """
    @pytest.fixture(scope="module")
    def storm():
        robot.config.WIND = -5

    @pytest.fixture(scope="module")
    def settings(storm):
        return robot.config

    @pytest.mark.success_rule
    def test_is_windy(episode, settings):
        assert settings.WIND == -5

    class TestInWind:
        def test_fails(self, storm, evaluation, monkeypatch):
            monkeypatch.setattr(robot.config, "VERBOSE", True)
            assert evaluation.success.count == 0
    """
    windy.write("robot/config.py", "WIND, VERBOSE = 0, False")
    windy.write("test_a.py", HEAD.replace("READ", DOTTED), tests)
    assert windy.run("--policy=toys:solves_100", "-n2", "--dist=loadscope").code == 0


IN_A_CLASS = """
    import pytest
    from toys import Slider

    pytestmark = pytest.mark.policyeval(task=Slider(), episodes=100)

    class TestRules:
        least = -100

        @classmethod
        def setup_class(cls):
            cls.least = 0

        @pytest.mark.success_rule
        def test_moves(self, episode):
            assert episode.final["v"] > self.least

    def test_gate(evaluation):
        evaluation.require_success(0.9)
    """


def test_a_rules_class_is_set_up_whichever_tests_run(project):
    project.write("test_a.py", IN_A_CLASS)
    assert project.run("--policy=toys:solves_70").code == 1
    assert project.evaluation()["result"]["succeeded"] == 70
    assert project.run("--policy=toys:solves_70", "--lf").code == 1
    assert project.evaluation()["result"]["succeeded"] == 70


def test_a_rule_is_not_judged_without_the_fixtures_of_its_class(project):
    fixture = '@pytest.fixture(scope="class", autouse=True)\n        @classmethod\n        def strict(cls)'
    project.write("test_a.py", IN_A_CLASS.replace("@classmethod\n        def setup_class(cls)", fixture))
    assert project.run("--policy=toys:solves_70").code == 1
    run = project.run("--policy=toys:solves_70", "--lf")
    assert (run.code, run.says("the fixtures of TestRules have not run")) == (2, True)


def test_nor_without_one_in_conftest_that_writes_to_it(project):
    fixture = """
    import pytest

    @pytest.fixture(scope="class", autouse=True)
    def strict(request):
        if request.cls:
            request.cls.least = 0
    """
    project.write("conftest.py", fixture)
    project.write("test_a.py", IN_A_CLASS.replace("setup_class", "unused"))
    run = project.run("--policy=toys:solves_70", "-k", "gate")
    assert (run.code, run.says("the fixtures of TestRules have not run")) == (2, True)


TORN_DOWN = """
import os
import tempfile
import pytest
from ramp import Constant, Ramp
from pytest_policyeval import vary

load = vary.Real(0, 0.1, nominal=0)
pytestmark = pytest.mark.policyeval(task=Ramp(0.0), episodes=100, batch=25, load=Constant, conditions={"load": load})

def test_above(evaluation):
    evaluation.require_success(0.9)

class TestRules:
    folder = None

    @classmethod
    def setup_class(cls):
        assert cls.folder is None
        cls.folder, cls.limits = tempfile.mkdtemp(prefix="scratch", dir="."), {"reward": 0.0}

    @classmethod
    def teardown_class(cls):
        os.rmdir(cls.folder)
        cls.folder = None
        cls.limits.clear()

    @pytest.mark.success_rule
    def test_climbs(self, episode):
        episode.check("climbed", episode.total_reward >= self.limits.get("reward", -9))

class TestWithNoSetup:
    @pytest.mark.success_rule
    def test_lasts(self, episode):
        assert episode.survived

def test_below(evaluation):
    evaluation.sweep("load", [0, 1]).require_success(0.9, within=(0, 1))
"""


@pytest.mark.parametrize("flags", [[], slow(["-k", "not above"]), slow(["-n2"]), slow(["-n2", "--dist=loadscope"])])
def test_a_rule_is_judged_between_the_setup_and_the_teardown_of_its_class(project, flags):
    shutil.copy(SUPPORT / "ramp.py", project.path)
    project.write("strong.pt", "1")
    project.write("test_a.py", TORN_DOWN)
    run = project.run("--policy=strong.pt", *flags)
    assert (run.code, run.says("1 failed", "test_below")) == (1, True)
    assert project.evaluation()["result"]["succeeded"] == 100
    assert not list(project.path.glob("scratch*"))


@pytest.mark.parametrize("flags", [[], slow(["-n2", "--dist=loadscope"])])
def test_a_setup_may_give_other_values_each_time_and_a_gate_may_not(project, flags):
    first = "def test_first(evaluation):\n        evaluation.require_success(0.9)\n\n    class TestRules:"
    tests = IN_A_CLASS.replace("class TestRules:", first).replace("cls.least = 0", "cls.least = time.time() / 1e12")
    project.write("test_a.py", "import time", tests)
    assert project.run("--policy=toys:solves_100", *flags).code == 0
    gate = """
    def test_strict(evaluation, monkeypatch):
        monkeypatch.setattr(TestRules, "least", 99)
        evaluation.require_success(0.9)
    """
    project.write("test_a.py", "import time", tests, gate)
    run = project.run("--policy=toys:solves_100", *flags)
    assert (run.code, run.says("TestRules.least")) == (2, True)


def test_nor_may_the_fixture_of_another_class(project):
    strict = """
    class TestStrictly:
        @pytest.fixture(scope="class", autouse=True)
        @classmethod
        def strict(cls):
            TestRules.least = 99

        def test_gate(self, evaluation):
            evaluation.require_success(0.9)
    """
    project.write("test_a.py", IN_A_CLASS, strict)
    run = project.run("--policy=toys:solves_100")
    assert (run.code, run.says("TestRules.least was 0, and is now 99")) == (2, True)
