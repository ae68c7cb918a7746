"""No selection, setting or typo turns a gate into a pass, and no report shows a missed gate as passed."""

import json
from xml.etree import ElementTree

import pytest
from toys import RULE

UNSAFE = """
import pytest
from toys import Slider

class Unsafe(Slider):
    def margins(self, sim):
        return -1 - sim.qpos[:, 0] ** 2
"""
BREAKABLE = """
def test_unrelated(evaluation):
    assert not os.environ.get("BROKEN")
"""


def statuses(project):
    report = project.report()
    return {(each["name"], gate["name"]): gate["status"] for each in report["evaluations"] for gate in each["gates"]}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("gate", ["--require-success=90%", "--override-ini=policyeval_require_success=90%"])
def test_last_failed_runs_a_gate_that_still_fails(project, gate, workers):
    project.write("test_a.py", RULE.replace("Slider(), episodes=100", '{"easy": Slider()}, episodes=50'), BREAKABLE)
    project.write("test_b.py", RULE)
    assert project.run("--policy=toys:solves_70", gate, BROKEN="1").code == 1
    assert project.run("--policy=toys:solves_70", gate, "--lf", "-n", workers).code == 1
    assert statuses(project)["Slider", "require-success"] == "failed"


def test_last_failed_keeps_a_marker_whose_file_has_another_failure(project):
    project.write("test_a.py", RULE, 'class TestOther:\n    def test_it(self): assert not os.environ.get("BROKEN")')
    project.write("test_b.py", RULE, 'def test_plain(): assert not os.environ.get("BROKEN")')
    assert project.run(BROKEN="1").code == 1
    assert project.run("--policy=toys:solves_70", "--require-success=90%", "--lf").code == 1
    assert list(statuses(project).values()) == ["failed", "failed"]


@pytest.mark.parametrize(
    "marked",
    [
        "pytestmark = pytest.mark.policyeval(task=Unsafe())",
        "@pytest.mark.policyeval(task=Unsafe())\nclass TestUnsafe:\n    pass",
        "pytestmark = pytest.mark.policyeval(task=Unsafe(), cases='none.json')",
    ],
)
@pytest.mark.parametrize("gate", ["--require-success=90%", "--override-ini=policyeval_require_success=90%"])
def test_a_marker_with_no_test_is_gated(project, marked, gate):
    project.write("none.json", '{"cases_version": 1, "cases": []}')
    project.write("test_a.py", RULE)
    project.write("test_b.py", UNSAFE, marked)
    assert project.run("--policy=toys:solves_100", gate).code == 1
    assert statuses(project) == {("Slider", "require-success"): "passed", ("Unsafe", "require-success"): "failed"}


def test_a_marker_with_nothing_to_judge_by_is_refused(project):
    project.write("test_a.py", RULE)
    project.write("test_b.py", UNSAFE, 'pytestmark = pytest.mark.policyeval(task={"bare": Slider()})')
    run = project.run("--policy=toys:solves_100", "--require-success=90%")
    assert run.code == 2
    assert run.says("bare has no success rule")


def test_a_marker_that_is_there_to_be_inherited_is_not_gated_itself(project):
    project.write(
        "test_a.py",
        UNSAFE,
        """
        @pytest.mark.policyeval(task=Slider())
        class TestBase:
            pass

        class TestMoves(TestBase):
            @pytest.mark.success_rule
            def test_moves(self, episode):
                assert episode.final["v"] > 0
        """,
    )
    assert project.run("--policy=toys:solves_100", "--require-success=90%").code == 0


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("pytest.ini", "[pytest]\npolicyeval_require-success = 90%"),
        ("pytest.ini", "[pytest]\npolicy_eval_require_success = 90%"),
        ("pytest.ini", "[pytest]\npolicy_require_success = 90%"),
        ("pytest.ini", "[pytest]\naddopts = -o policyeval_require_sucess=90%"),
        ("pyproject.toml", '[tool.pytest.ini_options]\nPolicyeval_Require_Success = "90%"'),
    ],
)
def test_a_misspelled_setting_is_refused(project, file, text):
    (project.path / "pytest.ini").unlink()
    project.write(file, text)
    project.write("test_a.py", RULE)
    run = project.run("--policy=toys:solves_70")
    assert run.code == 2
    assert run.says("there is no setting", "Did you mean policyeval_require_success?")


def test_a_projects_own_setting_is_left_alone(project):
    project.write("pytest.ini", "[pytest]\npolicyeval_team = legs\nsomething_else = 1")
    project.write("conftest.py", 'def pytest_addoption(parser):\n    parser.addini("policyeval_team", "")')
    project.write("test_a.py", RULE)
    assert project.run("--policy=toys:solves_70").code == 0


def test_a_setting_does_not_soften_a_flag(project):
    sides = ("--policy=toys:solves_85", "--compare=toys:solves_100")
    project.write("test_a.py", RULE)
    project.write("pytest.ini", "[pytest]\npolicyeval_tolerance = 30%")
    assert project.run(*sides, "--fail-if-worse").code == 1
    assert statuses(project) == {("Slider", "fail-if-worse"): "failed", ("Slider", "policy-tolerance"): "passed"}
    assert project.run(*sides, "--fail-if-worse", "--policy-tolerance=30%").code == 0
    assert project.run(*sides, "-o", "policyeval_fail_if_worse=true").code == 0


WINDY = """
import os
import pytest
from toys import Slider

GUST, LEAST = 0, 0

class Windy(Slider):
    wind = 0
    resets = 0

    def reset(self, sim):
        Windy.resets += 1
        super().reset(sim)

    def substep(self, sim):
        sim.qfrc_applied[:] = self.wind + GUST + float(os.environ.get("WIND", 0))

pytestmark = pytest.mark.policyeval(task=Windy())

@pytest.mark.success_rule
def test_moves(episode):
    episode.check("forward", episode.final["v"] > LEAST)
"""


@pytest.mark.parametrize(
    ("change", "name", "workers"),
    [
        ('monkeypatch.setattr(Windy, "wind", wind)', "Windy.wind", 0),
        ('monkeypatch.setattr(Windy, "wind", wind)', "Windy.wind", 2),
        ('monkeypatch.setattr("test_a.GUST", wind)', "test_a.GUST", 0),
        ('monkeypatch.setattr("test_a.LEAST", -wind)', "test_a.LEAST", 0),
        ('monkeypatch.setenv("WIND", str(wind))', "the variable WIND", 0),
        ('monkeypatch.setattr("toys.solves_100.count", 100 + 20 * wind)', "the policy.count", 0),
        ("evaluation.success; Windy.wind = wind", "Windy.wind", 0),
    ],
)
def test_a_gate_cannot_vary_a_task_whose_episodes_have_run(project, change, name, workers):
    gate = f"""
    @pytest.mark.parametrize("wind", [0, -5])
    def test_robust(evaluation, monkeypatch, wind):
        {change}
        evaluation.require_success(0.9)
    """
    project.write("test_a.py", WINDY, gate)
    run = project.run("--policy=toys:solves_100", "-n", workers)
    assert run.code == 2
    assert run.says("changed after its episodes ran", name, "a task for each case")


@pytest.mark.parametrize("workers", [0, 2])
def test_a_change_that_every_test_makes_alike_stands(project, workers):
    gates = """
    Windy.log = Windy.port = None

    @pytest.fixture(autouse=True, scope="module")
    def own_port():
        Windy.port = os.getpid()

    @pytest.fixture(autouse=True)
    def storm(monkeypatch, tmp_path):
        monkeypatch.setattr(Windy, "wind", -5)
        monkeypatch.setattr(Windy, "log", tmp_path)

    @pytest.mark.parametrize("twice", range(2))
    def test_fails(evaluation, monkeypatch, twice):
        monkeypatch.setenv("UNRELATED", str(twice))
        assert evaluation.success.count == 0
    """
    project.write("test_a.py", WINDY, gates)
    assert project.run("--policy=toys:solves_100", "-n", workers).code == 0


def headings(project):
    page = (project.results / "report.html").read_text().partition("<h1>")[2].partition("</h1>")[0]
    return page, (project.results / "summary.md").read_text().partition("## ")[2].splitlines()[0]


def test_a_gate_that_its_test_catches_is_shown_as_missed(project):
    gates = """
    def test_good_enough(evaluation):
        try:
            evaluation.require_success(0.9)
        except AssertionError:
            pass

    def test_no_regression(evaluation):
        try:
            evaluation.require_not_worse()
        except Exception:
            pass

    def test_lenient(evaluation):
        evaluation.require_success(0.5)
    """
    project.write("test_a.py", RULE, gates)
    run = project.run("--policy=toys:solves_70")
    assert run.code == 0
    assert run.says("MISSED AND CAUGHT test_good_enough", "70 of 100", "MISSED AND CAUGHT test_no_regression")
    assert sorted(statuses(project).values()) == ["caught", "caught", "passed"]
    for heading in headings(project):
        assert "gate missed" in heading.lower()
        assert not set("✓✅") & set(heading)
    assert len(list(ElementTree.parse(project.results / "junit.xml").iter("skipped"))) == 2


def test_a_run_with_no_gate_gets_no_tick(project):
    project.write("test_a.py", RULE)
    assert project.run("--policy=toys:solves_0", "--policy-leaderboard=board.json").code == 0
    for heading in headings(project):
        assert "no gate" in heading.lower()
        assert not set("✓✅") & set(heading)
    (entry,) = json.loads((project.path / "board.json").read_text())
    assert entry["meta"]["verdict"] == "no gate"


def test_a_miss_under_xfail_gets_no_tick(project):
    gates = """
    @pytest.mark.xfail
    def test_good_enough(evaluation):
        evaluation.require_success(0.9)

    def test_lenient(evaluation):
        evaluation.require_success(0.5)
    """
    project.write("test_a.py", RULE, gates)
    assert project.run("--policy=toys:solves_70").code == 0
    assert all("gate missed" in heading.lower() for heading in headings(project))


@pytest.mark.parametrize("entry_point", ["Windy", '"test_a:Windy"'])
def test_a_gate_cannot_vary_a_registered_environment(project, entry_point):
    source = f"""
    import gymnasium, pytest
    from toys import Counter

    class Windy(Counter):
        wind = 0

        def outcome(self, action):
            return -self.wind, False, self.t == 2, {{}}

    gymnasium.register("Windy-v0", entry_point={entry_point})
    pytestmark = pytest.mark.policyeval(task="Windy-v0", episodes=4, policy="noop")

    @pytest.mark.parametrize("wind", [0, 5])
    def test_robust(evaluation, monkeypatch, wind):
        monkeypatch.setattr(Windy, "wind", wind)
        evaluation.require_metric("total_reward", at_least=0)
    """
    project.write("test_a.py", source)
    run = project.run()
    assert (run.code, run.says("Windy.wind was 0, and is now 5")) == (2, True)


@pytest.mark.parametrize(("key", "code"), [("out", 0), ("new", 0), ("wind", 2)])
def test_only_the_keys_that_the_task_reads_count(project, key, code):
    gates = f"""
    @pytest.mark.parametrize("value", [0, -5])
    def test_notes(evaluation, value):
        CONFIG["{key}"] = value
        evaluation.require_success(0.9)
    """
    task = WINDY.replace("GUST, LEAST = 0, 0", 'CONFIG, LEAST = {"wind": 0, "out": None}, 0')
    project.write("test_a.py", task.replace("GUST", 'CONFIG["wind"]'), gates)
    assert project.run("--policy=toys:solves_100").code == code
