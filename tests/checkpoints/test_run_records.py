"""What a run leaves for a history and for trackers: its tags, commit and time, flat numbers, and the hook."""

import json
import shutil
import subprocess
from datetime import UTC, datetime
from xml.etree import ElementTree

import pytest
from harness import SUPPORT
from summaries import HOSTILE, MARKDOWN
from toys import Slider, Solves
from training_runs import MARKED, Constant, Reach, reaches

from pytest_policyeval import PolicyEvalError, evaluate

HOOK = """
def pytest_policyeval_finished(report, folder):
    with open("calls.txt", "a") as file:
        print(report["run_id"], (folder / "report.html").exists(), file=file)
    raise OSError("the tracker is down")
"""


def git(project, *arguments):
    command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com", *arguments]
    return subprocess.run(command, cwd=project.path, check=True, capture_output=True, text=True).stdout.strip()


def test_a_report_has_its_tags_commit_and_time_and_the_hook_gets_it_once(project):
    shutil.copy(SUPPORT / "training_runs.py", project.path)
    project.write("test_a.py", MARKED)
    project.write("conftest.py", HOOK)
    project.write("pytest.ini", "[pytest]\npolicyeval_tag =\n  team=legs\n  step=0")
    for command in (["init"], ["add", "."], ["commit", "-m", "first"]):
        git(project, *command)
    started = datetime.now(UTC)
    run = project.run("--policy=noop", "--policy-tag=step=500", "--policy-tag", "note=a=b", "-n2")
    report = project.report()
    assert (run.code, run.says("pytest_policyeval_finished failed", "the tracker is down")) == (0, True)
    assert (project.path / "calls.txt").read_text() == f"{report['run_id']} True\n"
    assert report["tags"] == {"team": "legs", "step": "500", "note": "a=b"}
    assert report["git"] == {"commit": git(project, "rev-parse", "HEAD"), "dirty": False}
    assert started <= datetime.fromisoformat(report["time"]) <= datetime.now(UTC)
    run = project.run("--policy=noop", "--policy-tag=step=")
    assert (run.code, run.says("takes KEY=VALUE"), len((project.path / "calls.txt").read_text().split())) == (
        2,
        True,
        2,
    )


def test_evaluate_stores_tags_outside_any_repository(tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    evaluate(Solves(1), Reach(), episodes=2, out="out", record=0, tag={"step": 5})
    report = json.loads((tmp_path / "out" / "report.json").read_text())
    assert (report["tags"], report["git"]) == ({"step": "5"}, {"commit": None, "dirty": None})
    with pytest.raises(PolicyEvalError, match="no comma"):
        evaluate(Solves(1), Reach(), tag={"a,b": 1})


def test_to_dict_has_each_known_number_under_a_flat_name(tmp_path):
    (tmp_path / "new.pt").write_text("1")
    (tmp_path / "old.pt").write_text("0")
    evaluation = evaluate("new.pt", Reach(), compare="old.pt", load=Constant, rules=[reaches], episodes=10)
    numbers = evaluation.to_dict()
    expected = {
        "episodes": 10,
        "success/rate": 1,
        # Wilson's interval for 10 of 10, and McNemar's test for 10 against 0.
        "success/low": 10 / (10 + 1.959964**2),
        "comparison/p_value": 2 / 2**10,
        "checks/reached/rate": 1,
        "baseline/success/rate": 0,
        "comparison/improved": 10,
        "metrics/spare/mean": 1 + numbers["baseline/metrics/total_reward/mean"],
    }
    assert {name: numbers[name] for name in expected} == pytest.approx(expected)
    assert {type(value) for value in numbers.values()} == {float}
    assert not any(name.startswith("safe/") for name in numbers)


def test_a_tag_stays_text_in_every_report(tmp_path):
    text = " ".join(HOSTILE)
    tags = {text.replace(",", "").strip(): text}
    evaluate("noop", Slider(), episodes=2, tag=tags, out="out", record=0)
    assert json.loads((tmp_path / "out/report.json").read_text())["tags"] == tags
    assert HOSTILE[0] not in (tmp_path / "out/report.html").read_text()
    rendered = MARKDOWN.render((tmp_path / "out/summary.md").read_text())
    assert ("<script" in rendered, "<img" in rendered, "<a " in rendered) == (False, False, False)
    assert ElementTree.parse(tmp_path / "out/junit.xml").find(".//img") is None
