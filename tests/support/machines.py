"""Stand-ins for other machines: processes on loopback that cannot see the controller's files."""

import functools
import os
import shlex
import socket
import subprocess
import sys
import time
from contextlib import contextmanager


@functools.cache
def can_hide():
    """Containers and some distributions allow no mount namespaces. Workers then only have other paths."""
    try:
        return subprocess.run(["unshare", "-rm", "mount", "-t", "tmpfs", "none", "/mnt"], check=False).returncode == 0
    except OSError:
        return False


def python_without(folder, script):
    """Write a `python` to which this folder is empty."""
    run = f'exec {shlex.quote(sys.executable)} "$@"'
    if can_hide():
        run = f'exec unshare -rm sh -c {shlex.quote(f"mount -t tmpfs none {shlex.quote(str(folder))} && {run}")} - "$@"'
    script.write_text(f"#!/bin/sh\n{run}\n")
    script.chmod(0o755)
    return script


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return value


@contextmanager
def serving(command, log, ready, **options):
    """Run a server until the block ends. It is up once it has printed `ready`."""
    with open(log, "wb") as file:
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=file, stderr=file, **options)
    try:
        wait_until(lambda: ready in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        yield process
    finally:
        process.terminate()
        process.communicate()


def processes_with(variable):
    """The ids of the live processes that have this NAME=value in their environment."""
    found = []
    for name in filter(str.isdecimal, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/environ", "rb") as file:
                found += [int(name)] if variable.encode() in file.read().split(b"\0") else []
        except OSError:
            continue
    return found


# A model file, a checkpoint with a side file, a fixture, a loader plugin, an assert, a tool and absolute paths.
_CONFTEST = """
import json, os, numpy as np, pytest

def pytest_addoption(parser):
    parser.addoption("--line", type=float, default=0.0)

@pytest.fixture(scope="session")
def line(request):
    import threading
    return {"x": request.config.getoption("line") + float(os.environ.get("LINE_SHIFT", 0)), "lock": threading.Lock()}

def pytest_policyeval_load(file):
    gain = float(file.path.read_text())
    scale = np.load(file.depends_on(file.path.with_name("statistics.npy")))[-1]
    return lambda observation: 0 * observation[:, :1] + gain * scale
"""
_TEST = """
import pathlib, pytest, toys

HERE = pathlib.Path(__file__).parent

class Rail(toys.Slider):
    model = HERE / "models" / "rail.xml"

class Lines:
    def run_evaluation(self, results_dir):
        return f"SUCCESS, {len(pathlib.Path(results_dir, 'episodes.csv').read_text().splitlines())}"

pytestmark = pytest.mark.policyeval(
    task=Rail(), episodes=24, batch=4, compare=HERE / "run" / "model_1.pt", tools=[Lines]
)

@pytest.mark.success_rule
def test_passes_the_line(episode, line):
    assert float(episode.final["x"]) > line["x"]

def test_no_regression(evaluation):
    evaluation.require_not_worse()
"""


def write_rail(project):
    import numpy as np
    from toys import SLIDER

    project.write("conftest.py", _CONFTEST)
    project.write("test_eval.py", _TEST)
    project.write("models/rail.xml", '<mujoco><include file="parts.xml"/></mujoco>')
    project.write("models/parts.xml", SLIDER)
    project.write("run/model_1.pt", "-1")
    project.write("run/model_2.pt", "1")
    project.write("run/model_2.pt.stamp.json", "{}")
    # Too large for Ray's workers to be sent before they ask.
    np.save(project.path / "run" / "statistics.npy", np.full(200_000, 0.5))


def results_of(project):
    """What two runs must have in common: the files, less the timings and the pictures."""
    evaluation = project.evaluation()
    files = {
        path.relative_to(project.results).as_posix(): path.read_bytes() if "traces" in path.parts else None
        for path in project.results.rglob("*")
        if path.is_file()
    }
    kept = {key: evaluation[key] for key in ("comparison", "gates", "notices", "recordings", "next")}
    return project.csv_bytes(), files, kept
