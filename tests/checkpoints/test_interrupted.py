"""A kill or a full disk in a search, a selection or a bisection loses nothing, and leaves nothing that looks valid."""

import shutil
import signal

import pytest
from harness import SUPPORT, slow
from ramp import STRONG, WEAK

TESTS = """
import pytest
from ramp import *
from pytest_policyeval import vary

pytestmark = pytest.mark.policyeval(
    task=Ramp(0.0), load=Constant, episodes=16, conditions={"cargo": vary.Real(0, 0.1)}
)

@pytest.mark.success_rule
def test_climbs(episode):
    climbs(episode)
"""
# It strikes as the fourth batch begins.
MISHAP = """
import os, resource, signal
from pytest_policyeval.run.execution.worker import Worker

simulate, batches = Worker.simulate, []

def watched(self, context, batch):
    batches.append(batch)
    if len(batches) == 4 and os.environ["MISHAP"] == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if len(batches) == 4:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1500, 1500))
    simulate(self, context, batch)

if os.environ.get("MISHAP"):
    Worker.simulate = watched
"""


def findings(project):
    report = project.report()
    explored = project.results / "explored.csv"
    return report["selection"], report["bisection"], project.csv_bytes(), explored.exists() and explored.read_bytes()


@pytest.mark.parametrize(("mishap", "code"), [("kill", -signal.SIGKILL), ("full disk", 2)])
@pytest.mark.parametrize(
    "flags",
    [
        pytest.param(["--policy-select=run"], id="selection"),
        slow(["--policy-bisect=run"], id="bisection"),
        slow(["--policy=run/model_3.pt", "--policy-search=512"], id="search"),
    ],
)
def test_the_last_results_are_kept_as_stale_and_the_next_run_goes_on_from_the_cache(flags, mishap, code, project):
    shutil.copy(SUPPORT / "ramp.py", project.path)
    project.write("test_ramp.py", TESTS)
    project.write("../plugins/mishap.py", MISHAP)
    for step, strength in enumerate([0.4, STRONG, WEAK, 0.5], start=1):
        project.write(f"run/model_{step}.pt", str(strength))
    project.write("conftest.py", "import sys\nsys.path.append('../plugins')\nimport mishap")
    whole = project.run(*flags)
    expected, report = findings(project), (project.results / "report.json").read_bytes()

    flags = (*flags, "--policy-cache=cache", "-q", "-p", "no:cacheprovider")
    assert (project.run(*flags, MISHAP=mishap).code, project.has_report()) == (code, False)
    assert (project.results / "report.json.stale").read_bytes() == report
    assert not (project.results / "explored.csv").exists()
    kept = {path: path.stat().st_mtime_ns for path in project.path.glob("cache/*.entry")}
    assert len(kept) >= 3

    assert (project.run(*flags).code, findings(project)) == (whole.code, expected)
    assert {path: path.stat().st_mtime_ns for path in kept} == kept
