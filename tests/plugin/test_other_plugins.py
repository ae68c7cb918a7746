"""pytest-randomly, -rerunfailures, -cov and -timeout change no episode, and no verdict."""

import sqlite3
from contextlib import closing
from xml.etree import ElementTree

import pytest
from harness import Project
from toys import RULE

# Draws from the generators that pytest-randomly seeds anew for each test.
SHAKY = """
import random

class Shaky(Slider):
    def substep(self, sim):
        sim.qvel[:] += np.random.normal(0, 0.3) + random.gauss(0, 0.3)

pytestmark = pytest.mark.policyeval(task={"b": Shaky(), "a": Slider()}, episodes=12, batch=4)

@pytest.mark.success_rule
def test_lucky(episode):
    episode.check("lucky", np.random.random() < 0.9)
    episode.metric("luck", random.random())

def test_gate(evaluation):
    evaluation.require_success(0.1)

@pytest.mark.policyeval(task={"c": Shaky()}, episodes=5, batch=4)
class TestInner:
    @pytest.mark.success_rule
    def test_far(self, episode):
        episode.check("far", episode.final["x"] > 0.5)
"""
SIDES = ("--policy=toys:solves_70", "--compare=random")

# Fails the first time that it is called.
LUCKY_LATER = """
rates = iter([0.9, 0.5, 0.5])
attempts = iter([False, True])

def test_by_require(evaluation):
    evaluation.require_success(next(rates))

def test_by_assert(evaluation):
    assert evaluation.success.count == 70 and next(attempts)

uploads = iter([ConnectionError, None])

def test_that_uploads(evaluation):
    evaluation.require_success(0.7)
    if error := next(uploads):
        raise error
"""


def shaky(project):
    project.write("test_eval.py", RULE, SHAKY)
    project.write("test_another.py", RULE.replace("episodes=100", "episodes=3"))
    return project


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    project = shaky(Project(tmp_path_factory.mktemp("plain")))
    assert project.run(*SIDES).code == 0
    assert len(project.rows()) == 2 * (12 + 12 + 5 + 3)
    return project.csv_bytes()


def test_shuffling_changes_no_byte_of_the_episodes(project, plain):
    shaky(project)
    orders = set()
    for seed in (1, 2):
        run = project.run(*SIDES, "-p", "randomly", f"--randomly-seed={seed}", "-v")
        assert (run.code, project.csv_bytes()) == (0, plain)
        orders.add(tuple(line.split()[0] for line in run.output.splitlines() if line.startswith("test_")))
    assert len(orders) == 2


def test_all_of_them_at_once_on_two_workers_with_warnings_as_errors(project, plain):
    plugins = ["-p", "randomly", "-p", "pytest_cov", "-p", "rerunfailures", "--randomly-seed=4", "--reruns=1"]
    run = shaky(project).run(*SIDES, *plugins, "--cov=.", "--timeout=200", "-W", "error", "-n", "2")
    assert (run.code, project.csv_bytes()) == (0, plain)
    with closing(sqlite3.connect(project.path / ".coverage")) as data:
        assert (str(project.path / "toys.py"),) in data.execute("select path from file").fetchall()


def test_too_little_coverage_fails_the_run_and_its_report(project):
    project.write("test_eval.py", RULE)
    run = project.run("--policy=toys:solves_70", "--episodes=2", "-p", "pytest_cov", "--cov=.", "--cov-fail-under=99")
    assert (run.code, project.report()["passed"]) == (1, False)


def test_a_rerun_turns_no_failed_gate_green_and_counts_nothing_twice(project):
    project.write("test_eval.py", RULE, LUCKY_LATER)
    flags = "--policy=toys:solves_70", "--require-success=0.8", "-p", "rerunfailures", "--reruns=1"
    run = project.run(*flags, "--junitxml=out.xml", BATCH_LOG="batches")
    gates = project.evaluation()["gates"]
    assert [(gate["name"], gate["status"]) for gate in gates] == [
        ("require-success", "failed"),
        ("test_by_assert", "failed"),
        ("test_by_require", "failed"),
        ("test_that_uploads", "passed"),
    ]
    assert "An earlier attempt failed" in gates[2]["message"]
    assert (run.code, run.says("3 failed, 71 passed", "30 missed", "4 rerun")) == (1, True)
    assert (project.path / "batches").read_text() == "70 0 main\n70 64 main\n"
    assert (len(project.rows()), project.evaluation()["result"]["succeeded"]) == (100, 70)
    assert ElementTree.parse(project.results / "junit.xml").getroot().get("failures") == "3"


def test_a_rerun_does_not_hide_a_policy_that_raised_once(project):
    project.write("test_eval.py", RULE)
    project.write(
        "flaky.py", "divisors = iter([0] + [1] * 99)\ndef policy(seen): return seen[:, :1] * (1 / next(divisors))"
    )
    run = project.run("--policy=flaky:policy", "--episodes=4", "-p", "rerunfailures", "--reruns=2")
    assert (run.code, project.has_report(), run.says("ZeroDivisionError")) == (2, False, True)


def test_a_replayed_miss_stays_red_and_is_told_once(project):
    project.write("test_eval.py", RULE)
    run = project.run("test_eval.py::test_moves[episode-80]", *SIDES[:1], "-p", "rerunfailures", "--reruns=2")
    assert (run.code, run.output.count("REPLAY")) == (1, 1)
