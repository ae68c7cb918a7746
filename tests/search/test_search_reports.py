"""Searches under pytest, and in each report."""

import csv
import json
import os
import shutil
import signal
import time

import jsonschema
import pytest
from harness import ROOT, SUPPORT
from search_toys import CONDITIONS, Ledge, marked, stays_on, weak
from summaries import HOSTILE, MARKDOWN

from pytest_policyeval import GateFailed, evaluate, vary

# This notes which process judged each batch of the search.
LOGGING = """
import os, time

@pytest.mark.success_rule
def test_logged(episode):
    if episode.number >= 1_000_000 and episode.number % 64 == 0:
        with open("../judged.log", "a") as file:
            print(os.getpid(), file=file)
        time.sleep(0.01)
"""


@pytest.fixture
def ledge(project):
    shutil.copy(SUPPORT / "search_toys.py", project.path)
    project.write("test_a.py", marked())
    return project


def explored(folder):
    with open(folder / "explored.csv", newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def findings(folder):
    (evaluation,) = json.loads((folder / "report.json").read_text())["evaluations"]
    (search,) = evaluation["searches"]
    keys = ("name", "conditions", "causes", "seed", "fails", "without")
    return search["found_after"], search["episodes"], [[case[key] for key in keys] for case in search["cases"]]


def test_every_report_has_the_cases_apart_from_the_rate_and_each_can_be_replayed(ledge):
    assert ledge.run().code == 0
    plain = ledge.csv_bytes(), ledge.evaluation()["result"]["rate"]
    run = ledge.run("--policy-search=512")
    headline = "fails with ground = ice and stairs = 9 (all else nominal): 128 of 128 fresh seeds"
    causes = "without the ground: 0 of 128; without the stairs: 0 of 128"
    assert (run.code, run.says(headline, causes)) == (1, True)
    assert (ledge.csv_bytes(), ledge.evaluation()["result"]["rate"]) == plain
    for name in ("summary.md", "report.html", "junit.xml"):
        assert headline in (ledge.results / name).read_text()

    schema = json.loads((ROOT / "pytest_policyeval" / "reports" / "report.schema.json").read_text())
    jsonschema.validate(ledge.report(), schema)
    (search,) = ledge.evaluation()["searches"]
    rows = explored(ledge.results)
    looked = [row["success"] for row in rows if row["source"] == "search"]
    assert (len(rows), len(looked), looked.index("false") + 1) == (search["episodes"], 512, search["found_after"])
    commands = [each for each in run.commands() if "--policy-set=wind=0" in each]
    for case, command in zip(search["cases"], commands, strict=True):
        row = next(row for row in rows if row["episode"] == str(case["episode"]))
        replay = ledge.run(*command)
        assert (replay.code, replay.says(row["digest"])) == (1, True)


def test_a_case_is_recorded_and_the_next_run_clears_its_files(ledge):
    ledge.run("--policy-search=64", "--policy-set=ground=ice", "--policy-set=push=0", "--policy-record=1")
    (case,) = ledge.evaluation()["searches"][0]["cases"]
    (recording,) = case["recordings"]
    assert (recording["episode"], (ledge.results / recording["files"]["mcap"]).exists()) == (case["episode"], True)
    assert ledge.run().code == 0
    assert list(ledge.results.glob("recordings/*")) == []


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_cases_are_the_same_serially_on_two_workers_in_evaluate_and_after_a_kill(ledge, tmp_path):
    with pytest.raises(GateFailed):
        evaluate(weak, Ledge(), rules=[stays_on], conditions=CONDITIONS, episodes=8, search=512, out="api", record=0)
    expected = findings(tmp_path / "api")
    ledge.write("test_a.py", marked(), LOGGING)
    log = tmp_path / "judged.log"

    def batches_judged():
        judged = log.read_text().split()
        log.unlink()
        return judged

    ledge.run("--policy-search=512")
    serial = (ledge.results / "explored.csv").read_bytes()
    total = len(batches_judged())
    assert findings(ledge.results) == expected

    ledge.run("--policy-search=512", "-n2")
    assert (findings(ledge.results), (ledge.results / "explored.csv").read_bytes()) == (expected, serial)
    assert len(set(batches_judged())) == 2

    running = ledge.start("--policy-search=512", "--policy-cache=cache")
    while running.process.is_alive() and len(list(ledge.path.glob("cache/*.entry"))) < 20:
        time.sleep(0.005)
    os.killpg(running.process.pid, signal.SIGKILL)
    assert (running.wait().code, ledge.has_report()) == (-signal.SIGKILL, False)
    batches_judged()
    ledge.run("--policy-search=512", "--policy-cache=cache")
    assert (findings(ledge.results), (ledge.results / "explored.csv").read_bytes()) == (expected, serial)
    assert len(batches_judged()) < total - 15


@pytest.mark.slow
@pytest.mark.ray
def test_the_cases_are_the_same_on_ray(ledge):
    found = []
    for flags in ([], ["--policy-ray=local"]):
        assert ledge.run("--policy-search=256", *flags).code == 1
        found.append(findings(ledge.results))
    assert found[0] == found[1]


def test_the_flag_gates_whatever_is_selected_and_needs_a_condition(ledge):
    ledge.write("test_b.py", marked().replace("conditions=CONDITIONS,", "").replace("Ledge", "Slider"))
    flags = ("--policy-search=64", "--policy-set=ground=ice", "--policy-set=push=0")
    run = ledge.run(*flags, "-k", "nothing")
    assert (run.code, ledge.evaluation()["name"]) == (1, "Ledge")
    assert ledge.run(*flags, "--lf", "test_a.py").code == 1
    run = ledge.run("--policy-search=64", "test_b.py")
    assert (run.code, run.says("no evaluation has any")) == (2, True)


def test_a_divergence_is_exit_2_with_a_command_that_shows_it(ledge):
    unstable = """
    class Ledge(Ledge):
        def reward(self, sim):
            return np.where(sim.conditions["push"] == 100, np.nan, super().reward(sim))
    pytestmark = pytest.mark.policyeval(task=Ledge(), policy="search_toys:mended", conditions=CONDITIONS, episodes=8)
    """
    ledge.write("test_a.py", marked(), unstable)
    run = ledge.run("--policy-search=256", "-n2")
    assert (run.code, run.says("diverged in a search", "--policy-set=push=100"), ledge.has_report()) == (2, True, False)


class Named(Ledge):
    def room(self, sim):
        return 0.5 - sim.conditions[self.condition]

    reward = room


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_conditions_name_and_unit_stay_text(tmp_path):
    task = Named()
    task.condition = "".join(filter(str.isprintable, "".join(HOSTILE))).replace("=", "").strip()
    conditions = {task.condition: vary.Real(0, 1, unit="".join(HOSTILE))}
    with pytest.raises(GateFailed):
        evaluate(weak, task, rules=[stays_on], conditions=conditions, episodes=2, search=8, out="out", record=0)
    assert task.condition not in (tmp_path / "out" / "report.html").read_text()
    rendered = MARKDOWN.render((tmp_path / "out" / "summary.md").read_text())
    assert ("<script" in rendered, "<img" in rendered, "<a " in rendered) == (False, False, False)
