import json
import os
import pty
import subprocess
import sys
from collections import Counter
from importlib.resources import files
from xml.etree import ElementTree

import jsonschema
import pytest
import xmlschema
from harness import Project, environment
from toys import RULE

MIXED = """
import numpy as np

class Rough(Slider):
    def endings(self, sim):
        return {"far, <b>\\"out\\"": sim.qpos[:, 0] > 1.4}

    def substep(self, sim):
        sim.qvel[5] = 1e12

pytestmark = pytest.mark.policyeval(task={"=1+1 é/x": Rough()})

@pytest.mark.success_rule
def test_names(episode):
    episode.check("@SUM(A1), \\"x\\" <y>\\x1b[2J\\n", episode.number != 7)

def test_gate(evaluation):
    evaluation.require_success(0.99)

def test_optional(evaluation):
    pytest.skip("not <today>")
"""


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("reports"))
    project.write("test_eval.py", RULE, MIXED)
    flags = "--policy=toys:solves_87", "--compare=toys:solves_70", "--fail-if-worse", "--junitxml=pytest.xml"
    project.outcome = project.run(*flags)
    assert project.outcome.code == 1
    return project


def test_report_json_follows_its_schema(finished):
    schema = json.loads((files("pytest_policyeval.reports") / "report.schema.json").read_text())
    jsonschema.validate(finished.report(), schema)
    assert {"mujoco", "torch", "python"} <= set(finished.report()["versions"])


def test_the_formats_agree_with_each_other(finished):
    result, rows = finished.evaluation()["result"], [row for row in finished.rows() if row["role"] == "policy"]
    failures = [int(row["episode"]) for row in rows if row["success"] == "false"]
    assert result["succeeded"] == 100 - len(failures)
    assert sorted(number for group in result["failure_groups"] for number in group["episodes"]) == failures
    assert result["endings"] == Counter(row["ended_by"] for row in rows)
    assert (result["problems"], len(result["endings"])) == (2, 3)
    for name, check in result["checks"].items():
        cells = [row[f"check:{name}"] for row in rows]
        assert (check["count"], check["n"]) == (cells.count("true"), 98)
    rewards = [float(row["total_reward"]) for row in rows if not row["problem"]]
    assert result["metrics"]["total_reward"]["mean"] == pytest.approx(sum(rewards) / 98)
    properties = {
        p.get("name"): p.get("value") for p in ElementTree.parse(finished.results / "junit.xml").iter("property")
    }
    assert (properties["succeeded"], properties["episodes"]) == (str(result["succeeded"]), "100")
    assert finished.outcome.says(f"succeeded in {result['succeeded']} of 100")


def test_csv_columns_and_order(finished):
    rows = finished.rows()
    assert ",".join(list(rows[0])[:14]) == (
        "evaluation,role,checkpoint,episode,seed,success,ended_by,steps,duration_s,total_reward,problem,start,digest,"
        "recording"
    )
    assert [(row["episode"], row["role"]) for row in rows] == [
        (str(n), r) for n in range(100) for r in ("policy", "baseline")
    ]


def test_users_text_stays_text(finished):
    assert finished.rows()[0]["evaluation"] == "'=1+1 é/x"
    assert finished.evaluation()["name"] == "=1+1 é/x"
    assert "\x1b" not in finished.outcome.output
    assert ElementTree.parse(finished.results / "junit.xml").find("testsuite").get("name") == "=1+1 é/x"


def test_notices_come_first_and_each_kind_of_failure_is_shown(finished):
    output = finished.outcome.output
    assert output.index("NOTICE  toys:solves_87 had a simulation problem in 2 of 100") < output.index("RESULT")
    rows = {int(row["episode"]): row for row in finished.rows() if row["role"] == "policy"}
    groups = finished.evaluation()["result"]["failure_groups"]
    worst = [min(group["episodes"], key=lambda number: float(rows[number]["total_reward"])) for group in groups]
    shown = [
        line.split()[1] for line in output.partition("WENT WRONG")[2].splitlines() if line.startswith("  episode ")
    ]
    assert shown == [f"{number}:" for number in worst]


def test_junit_has_a_case_for_each_gate(finished):
    cases = ElementTree.parse(finished.results / "junit.xml").iter("testcase")
    outcomes = {case.get("name"): [child.tag for child in case if child.tag != "system-out"] for case in cases}
    assert outcomes == {"fail-if-worse": [], "test_gate": ["failure"], "test_optional": ["skipped"]}


def test_pytests_own_junit_file_gets_the_counts_and_shows_misses_as_passed(finished):
    suite = ElementTree.parse(finished.path / "pytest.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures"), suite.get("skipped")) == ("203", "1", "1")
    assert suite.find("properties/property[@name='=1+1 é/x.episodes']").get("value") == "100"
    assert "MISSED episode 90: forward" in suite.find("testcase[@name='test_moves[episode-90]']/system-out").text


def test_both_junit_files_follow_jenkins_schema(finished, reference_data):
    schema = xmlschema.XMLSchema(reference_data / "junit-10.xsd")
    schema.validate(finished.results / "junit.xml")
    schema.validate(finished.path / "pytest.xml")


def test_nothing_that_we_did_not_write_is_removed(project):
    project.write("test_eval.py", RULE)
    notes, theirs = project.write("policyeval-results/notes.txt", "mine"), project.write("report.json", "{}")
    assert [project.run("--policy=noop").code, project.run("--policy=missing").code] == [0, 2]
    assert project.run("--policy=noop").code == 0
    assert notes.read_text() == "mine"
    assert not list(project.results.glob("*.stale"))
    run = project.run("--policy=noop", "--policy-out=.")
    assert (run.code, theirs.read_text()) == (2, "{}")
    assert run.says("report.json is in the way")


def test_a_results_folder_that_cannot_be_made_is_refused_before_any_episode(project):
    project.write("test_eval.py", RULE)
    run = project.run("--policy=toys:solves_70", "--policy-out=pytest.ini/out", BATCH_LOG="batches")
    assert (run.code, (project.path / "batches").exists()) == (2, False)
    assert run.says("the results cannot be written")


def test_a_terminal_gets_a_progress_bar_and_a_pipe_does_not(project, finished):
    project.write("test_eval.py", RULE)
    ours, theirs = pty.openpty()
    words = [sys.executable, "-m", "pytest", "--policy=noop"]
    with subprocess.Popen(words, cwd=project.path, env=environment(TERM="xterm"), stdout=theirs):
        os.close(theirs)
        shown = b""
        try:
            while chunk := os.read(ours, 4096):
                shown += chunk
        except OSError:
            os.close(ours)
    assert b"simulating [" in shown
    assert b"/100 episodes" in shown
    assert "simulating [" not in finished.outcome.output


def test_the_summary_is_appended_to_a_github_step_summary(project):
    project.write("test_eval.py", RULE)
    page = project.write("step.md", "earlier\n")
    assert project.run("--policy=toys:solves_87", GITHUB_STEP_SUMMARY=str(page)).code == 0
    assert page.read_text() == "earlier\n\n" + (project.results / "summary.md").read_text()
