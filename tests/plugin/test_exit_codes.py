"""Whatever could make a number wrong ends with 2, names its cause, and leaves no report that looks valid."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from harness import environment, slow
from toys import RULE

SERIAL_AND_XDIST = pytest.mark.parametrize("workers", [(), ("-n", "2")], ids=["serial", "xdist"])
POLICYEVAL = Path(sys.executable).with_name("policyeval")


def misbehaving(project, statement, marker=""):
    """A task that does this in the middle of the second batch."""
    project.write(
        "test_eval.py",
        RULE,
        f"""
        import ctypes, os, pathlib, signal, time

        class Bad(Slider):
            def substep(self, sim):
                if sim.step == 3 and sim.seeds[0] == 64:
                    pathlib.Path("reached").touch()
                    {statement}

        pytestmark = pytest.mark.policyeval(task=Bad(), {marker})
        """,
    )


def wait_until_reached(project):
    deadline = time.monotonic() + 120
    while not (project.path / "reached").exists():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture
def after_a_green_run(project):
    project.write("test_eval.py", RULE)
    assert project.run("--policy=toys:solves_100").code == 0
    assert project.has_report()
    return project


def assert_refused(project, run, *phrases):
    assert (run.code, project.has_report()) == (2, False)
    assert run.says(*phrases)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--policy=noop", "--require-success=1.5"], "a rate from 0 to 1, written as 0.9 or 90%, not '1.5'"),
        (["--policy=noop", "--require-success=nan"], "a rate from 0 to 1"),
        (["--policy=noop", "--fail-if-worse"], "--fail-if-worse needs a baseline"),
        (["--policy=noop", "--compare="], "--compare was given no value"),
        (["--policy=noop", "--compare"], "--compare was given no value"),
        (["--policy="], "--policy was given no value"),
        (["--compare=noop"], "has no policy to evaluate"),
        (["--require-success=0.5"], "has no policy to evaluate"),
        (["--policy=noop", "--episodes=0"], "--episodes must be a whole number from 1 to 10,000,000"),
        (["--policy=noop", "--policy-batch=1e9"], "--policy-batch must be a whole number"),
        (["--policy=noop", "--policy-device=cuda:99"], "the device 'cuda:99' is not available"),
        (["--policy=noop", "--require-sucess=0.9"], "unrecognized arguments: --require-sucess=0.9"),
        (["--policy=noop", "-k", "nothing"], "nothing was evaluated"),
        (["--policy=noop", "missing_test.py"], "not found"),
        (["--policy=missing.pt"], "the checkpoint missing.pt does not exist"),
        (["--policy=noop", "--compare=pytest.ini"], "in no known format"),
        (["--policy=toys:nothing"], "has no attribute 'nothing'"),
        (["--policy=numpy:abs"], "actions of shape (64, 2), but the task takes (64, 1)"),
    ],
)
def test_refused_flags_and_checkpoints(after_a_green_run, flags, message):
    assert_refused(after_a_green_run, after_a_green_run.run(*flags), message)
    assert (after_a_green_run.results / "report.json.stale").exists()


def test_a_policy_with_no_marked_test_is_not_a_green_run(project):
    project.write("test_other.py", "def test_other(): pass")
    assert_refused(project, project.run("--policy=noop"), "nothing was evaluated")


def test_a_policy_from_the_environment_counts_too(project):
    assert project.run(PYTEST_ADDOPTS="--policy=noop").code == 2


def test_a_broken_conftest(project):
    project.write("conftest.py", "import not_installed")
    assert_refused(project, project.run("--policy=noop"), "conftest", "not_installed")


@SERIAL_AND_XDIST
def test_a_module_that_names_its_policy_but_cannot_be_imported(after_a_green_run, workers):
    after_a_green_run.write("test_eval.py", RULE, "import not_installed")
    assert_refused(after_a_green_run, after_a_green_run.run(*workers), "test_eval.py could not be collected")


@SERIAL_AND_XDIST
def test_a_typo_in_a_rule(after_a_green_run, workers):
    after_a_green_run.write("test_eval.py", RULE.replace("episode.survived", "episode.survivd"))
    run = after_a_green_run.run("--policy=noop", "--junitxml=out.xml", *workers)
    assert_refused(after_a_green_run, run, "the rule test_moves broke on episode", "survivd", 'test_eval.py", line 9')
    assert (
        '<testcase classname="policyeval" name="valid result"><error'
        in (after_a_green_run.path / "out.xml").read_text()
    )


def test_an_error_that_a_test_swallows_still_ends_the_run(project):
    misbehaving(project, "assert False, 'an assert in a task is no miss'")
    with open(project.path / "test_eval.py", "a") as file:
        file.write("def test_gate(evaluation):\n    with pytest.raises(Exception):\n        evaluation.success\n")
    assert_refused(project, project.run("--policy=noop", "-k", "gate"), "the task Bad broke at step 4", "is no miss")


def test_a_worker_killed_in_the_middle_of_a_batch(after_a_green_run):
    misbehaving(after_a_green_run, "os.kill(os.getpid(), signal.SIGKILL)", marker="policy='noop'")
    run = after_a_green_run.run("-n", "2")
    assert_refused(after_a_green_run, run, "was lost while it simulated episodes 64 to 99 of Bad")


@pytest.mark.parametrize(
    ("name", "workers"), [("SIGINT", ()), ("SIGTERM", ()), ("SIGTERM", ("-n", "2")), slow("SIGINT", ("-n", "2"))]
)
def test_a_cancellation(after_a_green_run, workers, name):
    misbehaving(after_a_green_run, "time.sleep(3)")
    running = after_a_green_run.start("--policy=noop", *workers)
    wait_until_reached(after_a_green_run)
    os.kill(running.process.pid, getattr(signal, name))
    assert_refused(after_a_green_run, running.wait(), f"cancelled by {name}")


# A mutex that is locked twice never returns to Python, whatever signal comes.
STUCK_IN_C = "lock = ctypes.create_string_buffer(64); [ctypes.{}(None).pthread_mutex_lock(lock) for _ in 'ab']"


@pytest.mark.parametrize(
    ("statement", "workers"),
    [("time.sleep(999)", ()), (STUCK_IN_C.format("CDLL"), ()), slow(STUCK_IN_C.format("CDLL"), ("-n", "2"))],
    ids=["python", "native", "native-xdist"],
)
def test_a_simulator_that_hangs(after_a_green_run, statement, workers):
    misbehaving(after_a_green_run, statement)
    run = after_a_green_run.run("--policy=noop", "--policy-timeout=2", *workers)
    assert_refused(after_a_green_run, run, "episodes 64 to 99 of Bad timed out", "--policy-timeout, 2 s", "in substep")


def test_pytest_timeout_is_never_a_missed_episode(project):
    project.write(
        "test_eval.py", RULE, "@pytest.mark.success_rule\ndef test_slow(episode): __import__('time').sleep(99)"
    )
    assert_refused(project, project.run("--policy=noop", "--timeout=3"), "Timeout")


def test_another_plugins_exit_is_not_a_pass(project):
    project.write("test_a.py", "import pytest\ndef test_leaves(): pytest.exit('enough', returncode=0)")
    project.write("test_eval.py", RULE)
    assert_refused(project, project.run("--policy=noop"), "cancelled by pytest.exit")


def command(project, *words, **variables):
    return subprocess.run(words, cwd=project.path, env=environment(**variables), capture_output=True, text=True)


def test_python_without_asserts_is_refused(project):
    project.write("test_eval.py", RULE)
    run = command(project, sys.executable, "-m", "pytest", "--policy=noop", "--assert=plain", PYTHONOPTIMIZE="1")
    assert run.returncode == 2
    assert "PYTHONOPTIMIZE" in run.stdout


@pytest.mark.parametrize(
    ("statement", "flags", "code", "message"),
    [
        ("pass", ["--require-success=0.7"], 0, ""),
        ("pass", ["--require-success=0.8"], 1, ""),
        ("ctypes.string_at(0)", [], 2, "killed by SIGSEGV"),
        ("os._exit(0)", [], 2, "exited with 0 without giving a valid result"),
        ("__import__('atexit').register(os.abort)", [], 2, "killed by SIGABRT"),
        (STUCK_IN_C.format("PyDLL"), ["--policy-timeout=1"], 2, "Timeout"),
        ("pass", ["--maxfail=many"], 2, "invalid int value"),
    ],
    ids=["passes", "fails", "crash", "exit", "crash-at-exit", "holds-the-interpreter", "usage"],
)
def test_policyeval_run_gives_2_where_a_plugin_cannot(project, statement, flags, code, message):
    misbehaving(project, statement)
    run = command(project, POLICYEVAL, "run", "--policy=toys:solves_70", *flags)
    assert (run.returncode, project.has_report()) == (code, code != 2), run.stdout + run.stderr
    assert message in run.stderr


def test_policyeval_run_passes_a_cancellation_on(project):
    misbehaving(project, "time.sleep(999)")
    words = [POLICYEVAL, "run", "--policy=noop"]
    with subprocess.Popen(words, cwd=project.path, env=environment(), stdout=subprocess.PIPE, text=True) as process:
        wait_until_reached(project)
        process.terminate()
        assert "cancelled by SIGTERM" in process.communicate(timeout=60)[0]
    assert process.returncode == 2


def test_policyeval_run_retires_the_last_report_when_a_conftest_breaks(after_a_green_run):
    after_a_green_run.write("conftest.py", "import not_installed")
    assert (command(after_a_green_run, POLICYEVAL, "run").returncode, after_a_green_run.has_report()) == (2, False)
