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
def test_a_gate_may_follow_the_class_and_cannot_do_without_it(run, project, setup):
    assert run(setup, GATE).code == 1
    assert project.evaluation()["result"]["succeeded"] == 0
    alone = run(setup, GATE, flags=["-k", "gate"])
    assert (alone.code, alone.says("which TestRules has not set up")) == (2, True)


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


def test_a_fixture_in_conftest_may_be_the_setup(run, project):
    fixture = """
    import pytest

    @pytest.fixture(scope="class", autouse=True)
    def strict(request):
        if request.cls:
            request.cls.least = 0
    """
    project.write("conftest.py", fixture)
    alone = run(GATE, flags=["-k", "gate"])
    assert (alone.code, alone.says("it reads least, which TestRules has not set up")) == (2, True)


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
