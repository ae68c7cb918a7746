"""Runs pytest in a process of its own, in a folder of its own."""

import csv
import gc
import json
import multiprocessing
import os
import re
import shlex
import shutil
import signal
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SUPPORT = ROOT / "tests" / "support"

# Forking a process that has imported torch already saves two seconds a run.
_LIBRARIES = (
    "torch mujoco mujoco.batch gymnasium scipy.special array_api_compat.numpy filelock jinja2 junit_xml execnet"
)
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([*_LIBRARIES.split(), "pytest"])

# These turn themselves on wherever they are installed. A test that wants one says `-p NAME`.
PLUGINS_OFF = "-p no:randomly -p no:pytest_cov -p no:rerunfailures -p no:hypothesispytest"


def slow(*values, **keywords):
    """A case that takes seconds, and adds little to its neighbours. `make test-all` runs it."""
    return pytest.param(*values, marks=pytest.mark.slow, **keywords)


def environment(PYTEST_ADDOPTS="--policy-record=0", **extra):
    """Filming takes seconds, so only runs that ask for it record."""
    # With TOX_ENV_DIR, pytest would keep one cache for all projects.
    left_out = ("PYTEST_", "GITHUB_STEP_SUMMARY", "TOX_ENV_DIR", "PYTHONUNBUFFERED")
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(left_out)}
    if "BATCH_LOG" in extra:
        # The log is to count the batches whose episodes count, and the spot check resets the policy for its replays.
        PYTEST_ADDOPTS += " --policy-spot-check=off"
    return {
        **inherited,
        "COLUMNS": "200",
        "PYTEST_ADDOPTS": f"{PLUGINS_OFF} {PYTEST_ADDOPTS}",
        "PYTHONDONTWRITEBYTECODE": "1",
        **extra,
    }


def _is_ours(folder):
    return folder == ROOT or folder.is_relative_to(ROOT / "tests")


def _pytest_main(folder, arguments, variables, log):
    os.setsid()
    # pytest collects garbage as it ends, and need not walk through all of torch for that.
    gc.freeze()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    sys.path[:] = [entry for entry in sys.path if entry and not _is_ours(Path(entry))]
    sys.dont_write_bytecode = True
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with open(log, "wb") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.exit(int(pytest.main(arguments)))


@dataclass
class Outcome:
    code: int
    output: str

    def says(self, *phrases):
        """Whether every phrase was printed, however the lines were wrapped."""
        flat = " ".join(self.output.split())
        return all(phrase in flat for phrase in phrases)

    def commands(self):
        """The commands that the report offers, as arguments for pytest."""
        return [shlex.split(line)[1:] for line in re.findall(r"^ +(pytest .*)$", self.output, re.MULTILINE)]

    def __repr__(self):
        return f"exit {self.code}"


class Running:
    def __init__(self, process, log):
        self.process, self._log = process, log

    def wait(self, seconds=240):
        self.process.join(seconds)
        hung = self.process.is_alive()
        if hung:
            os.killpg(self.process.pid, signal.SIGKILL)
        output = self._log.read_text(errors="replace")
        print(output)
        assert not hung, "pytest hung"
        return Outcome(self.process.exitcode, output)


class Project:
    def __init__(self, tmp_path):
        self.path = tmp_path / "project"
        self.path.mkdir()
        self._log = tmp_path / "output.txt"
        self.write("pytest.ini", "[pytest]\n")
        shutil.copy(SUPPORT / "toys.py", self.path)

    def write(self, name, *parts):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\n".join(map(textwrap.dedent, parts)), encoding="utf-8")
        return path

    def start(self, *arguments, **variables):
        process = _CONTEXT.Process(
            target=_pytest_main, args=(self.path, [str(a) for a in arguments], environment(**variables), self._log)
        )
        process.start()
        return Running(process, self._log)

    def run(self, *arguments, **variables):
        return self.start(*arguments, **variables).wait()

    @property
    def results(self):
        return self.path / "policyeval-results"

    def has_report(self):
        return any((self.results / name).exists() for name in ("report.json", "episodes.csv", "junit.xml"))

    def report(self):
        return json.loads((self.results / "report.json").read_text())

    def evaluation(self):
        (only,) = self.report()["evaluations"]
        return only

    def rows(self):
        with open(self.results / "episodes.csv", newline="", encoding="utf-8") as file:
            return list(csv.DictReader(file))

    def csv_bytes(self):
        return (self.results / "episodes.csv").read_bytes()
