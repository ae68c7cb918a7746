import json
import shutil
import subprocess
import sys

import pytest
from harness import ROOT, environment


def with_example(project, name):
    shutil.copytree(ROOT / "examples" / name, project.path, dirs_exist_ok=True)


def test_cartpole(project):
    with_example(project, "cartpole")
    assert project.run("--policy=new.pt", "--compare=old.pt").code == 0
    evaluation = project.evaluation()
    assert 0 < evaluation["baseline"]["succeeded"] < evaluation["result"]["succeeded"] < 100
    assert (evaluation["comparison"]["verdict"], evaluation["notices"]) == ("better", [])
    assert project.run("--policy=old.pt", "--compare=new.pt").code == 1


@pytest.mark.slow
def test_the_cartpole_trainer_learns_and_stamps(project):
    with_example(project, "cartpole")
    (project.path / "out").mkdir()
    words = [sys.executable, "train.py", "--out=out", "--updates=20"]
    subprocess.run(words, cwd=project.path, env=environment(), check=True)
    project.run("--policy=out/new.pt", "--compare=out/old.pt")
    assert project.evaluation()["result"]["succeeded"] > 75
    assert json.loads((project.path / "out/new.pt.stamp.json").read_text())["task"] == "CartPole"


def test_gymnasium(project):
    with_example(project, "gymnasium")
    flags = "--policy=lean:follow_the_pole", "--compare=random", "--require-success=0.9", "--fail-if-worse"
    assert project.run(*flags, "--episodes=20").code == 0
    assert project.evaluation()["comparison"]["verdict"] == "better"


def test_reach_avoid(project):
    with_example(project, "reach_avoid")
    assert project.run().code == 0
    report = project.report()
    assert report["adversaries"][0]["strongest"] == "Puck-vs-storm"
    assert [each["notices"] for each in report["evaluations"]] == [[]] * 3
    assert project.run("--policy=noop", "--policy-adversary=noop", "-k", "mostly_safe").code == 1
