"""What a task or a rule reads cannot depend on which tests run, or where, without the run being refused."""

import pytest
from harness import slow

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
    assert (run.code, run.says("changed after its episodes ran", "which optional keys test_a.SETTINGS has")) == (
        2,
        True,
    )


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


def test_gates_may_change_what_no_rule_reads(windy):
    tests = """
    import os
    import pytest
    import robot.config
    from toys import Slider

    RESULTS, PASSED = {"speeds": []}, []

    @pytest.mark.policyeval(task=Slider(), episodes=8)
    class TestSlider:
        rate = None

        @pytest.mark.success_rule
        def test_moves(self, episode):
            RESULTS["speeds"].append(episode.final["v"])
            episode.check("forward", episode.final["v"] > getattr(robot.config, "WIND", 0))

        @pytest.mark.parametrize("level", [0.1, 0.2, 0.3])
        def test_gate(self, evaluation, level, monkeypatch):
            monkeypatch.setattr(robot.config, "VERBOSE", level)
            evaluation.require_success(level)
            type(self).rate = RESULTS["forward"] = evaluation.success.rate
            PASSED.append(level)
    """
    windy.write("robot/config.py", "WIND, VERBOSE = 0, False")
    windy.write("test_a.py", tests)
    assert windy.run("--policy=toys:solves_100").code == 0
