"""Installed but unused, the plugin changes nothing."""

import re
import subprocess
import sys

import pytest
from harness import environment
from toys import RULE

ORDINARY = """
import signal, sys, pytest

@pytest.fixture
def episode():
    return "my own"

def test_passes(episode):
    assert episode == "my own"
    assert not {"numpy", "torch", "mujoco", "scipy"} & set(sys.modules)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL

def test_fails():
    assert False
"""


@pytest.mark.parametrize("arguments", [[], ["-k", "nothing"], ["--wrong"], ["-n", "1", "-x"]])
def test_output_and_exit_code_are_those_of_plain_pytest(project, arguments):
    project.write("test_ordinary.py", ORDINARY)

    def run(*extra):
        words = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments, *extra]
        done = subprocess.run(
            words, cwd=project.path, env=environment(PYTEST_ADDOPTS=""), capture_output=True, text=True
        )
        return done.returncode, re.sub(r"in [\d.]+s", "", done.stdout + done.stderr)

    with_plugin = run()
    assert with_plugin == run("-p", "no:policyeval")
    assert "FAILED test_ordinary.py::test_passes" not in with_plugin[1]
    assert {path.name for path in project.path.iterdir()} == {"pytest.ini", "toys.py", "test_ordinary.py"}


def test_collecting_leaves_the_last_report_alone(project):
    project.write("test_eval.py", RULE)
    assert project.run("--policy=noop").code == 0
    run = project.run("--policy=noop", "--require-success=0.5", "--collect-only", "-q")
    assert (run.code, project.has_report()) == (0, True)
    assert run.says("test_eval.py::test_moves[episode-99]", "test_eval.py::require-success")


@pytest.mark.parametrize("workers", [(), ("-n", "1")])
def test_a_checkpoint_after_a_space_does_not_bring_in_its_own_projects_settings(project, workers):
    other = project.path.parent / "other"
    other.mkdir()
    (other / "pytest.ini").write_text("[pytest]\naddopts = --episodes=3 --unknown-here\n")
    (other / "conftest.py").write_text("raise RuntimeError('the wrong project')")
    (other / "new.bin").write_text("weights")
    project.write("pytest.ini", "[pytest]\npolicyeval_batch = 9")
    project.write("test_eval.py", RULE.replace("episodes=100", "load=lambda file: solves_87"))
    run = project.run("--policy", other / "new.bin", "--require-success", "0.9", *workers)
    assert run.code == 1
    assert run.says(f"rootdir: {project.path}")
    assert (project.evaluation()["planned"], project.evaluation()["tested"]["batch"]) == (100, 9)
