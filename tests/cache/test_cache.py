"""--policy-cache in real runs. The policies log each batch that they are asked to start."""

import signal

import pytest
from toys import RULE

from pytest_policyeval import evaluate

SIDES = ("--policy=toys:solves_85", "--compare=toys:solves_70", "--policy-batch=25", "--policy-cache=cache")


def simulated(project):
    """The (policy, first seed) of each batch since the last call."""
    log = project.path / "batches"
    lines = log.read_text().splitlines() if log.exists() else []
    log.unlink(missing_ok=True)
    return sorted((int(line.split()[0]), int(line.split()[1])) for line in lines)


def run(project, *arguments, **variables):
    return project.run(*arguments, BATCH_LOG="batches", **variables)


def test_a_killed_run_resumes_to_the_same_episodes(project):
    killer = """
        @pytest.mark.success_rule
        def test_lives(episode):
            if episode.number == 50 and os.path.exists("armed"):
                os.kill(os.getpid(), 9)
    """
    project.write("test_it.py", RULE, killer)
    assert run(project, *SIDES[:-1]).code == 0
    whole, everything = project.csv_bytes(), simulated(project)
    assert len(everything) == 8

    armed = project.write("armed", "")
    assert run(project, *SIDES).code == -signal.SIGKILL
    finished = [batch for batch in simulated(project) if batch[1] < 50]
    assert len(finished) == 4
    armed.unlink()
    # Other processes, with other hash seeds, find the entries.
    assert run(project, *SIDES, "-n2").code == 0
    assert simulated(project) == [batch for batch in everything if batch not in finished]
    assert project.csv_bytes() == whole
    assert [project.evaluation()[side]["cost"]["cached_episodes"] for side in ("result", "baseline")] == [50, 50]


CONFTEST = """
    import os
    import pytest

    @pytest.fixture(scope="session")
    def limit(request):
        with open("limit") as file:
            return {"speed": float(file.read())}

    @pytest.fixture(scope="session")
    def log():
        with open("log", "w") as file:
            yield file

    def pytest_policyeval_load(file):
        from toys import Solves
        return Solves(int(file.path.read_text()))
"""
CLASSES = """
    import pytest
    from toys import Slider

    @pytest.mark.policyeval(task={"plain": Slider()}, episodes=4)
    class TestPlain:
        @pytest.mark.success_rule
        def test_fast(self, episode, limit):
            assert episode.final["v"] > limit["speed"]

    @pytest.mark.policyeval(task={"logged": Slider()}, episodes=4, policy="noop")
    class TestLogged:
        @pytest.mark.success_rule
        def test_logs(self, episode, log):
            print(episode.number, file=log)
"""


def test_fixtures_conftest_and_traces(project):
    project.write("conftest.py", CONFTEST)
    project.write("test_it.py", CLASSES)
    project.write("three.txt", "3")
    project.write("limit", "0")
    flags = ("--policy=three.txt", "--policy-cache=cache")

    def plain(*arguments):
        assert run(project, *flags, "-k", "TestPlain", *arguments).code == 0
        return project.evaluation()["result"]["succeeded"], len(simulated(project))

    assert run(project, *flags).says(
        "three.txt is not cached, because the fixture log holds a _io.TextIOWrapper, which cannot be hashed."
    )
    assert len(simulated(project)) == 2
    assert plain() == (3, 0)
    assert plain("--policy-traces") == (3, 1)
    project.write("limit", "9")
    assert plain() == (0, 1)
    project.write("conftest.py", CONFTEST, "os.umask(0o22)")
    assert plain() == (0, 1)


def test_a_folder_that_cannot_be_written_is_reported(tmp_path):
    (tmp_path / "cache").write_text("a file is in the way")
    with pytest.warns(UserWarning, match="random is not cached, because .*cache cannot be written to"):
        assert len(evaluate("random", "Pendulum-v1", episodes=2, cache="cache").episodes) == 2
