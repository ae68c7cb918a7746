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


def test_sweeps_tell_the_walking_checkpoints_apart(project):
    with_example(project, "locomotion")
    sweeps = ("push=0:140:3", "friction=0.02:1:3", "payload=0:20:3", "delay=0:3:2")
    flags = "--policy=robust.pt", "--compare=plain.pt", "--episodes=16", "--policy-batch=16", "-k", "together"
    flags += ("test_walking.py",)
    assert project.run(*flags, *(f"--policy-sweep={sweep}" for sweep in sweeps)).code == 0
    evaluation = project.evaluation()
    assert (evaluation["comparison"]["verdict"], evaluation["notices"]) == ("better", [])

    def values_that_hold(side):
        return {
            sweep["name"]: [point["value"] for point in sweep[side]["points"] if point["success"]["rate"] >= 0.9]
            for sweep in evaluation["sweeps"]
        }

    assert values_that_hold("result") == {"push": [0, 70], "friction": [0.51, 1], "payload": [0, 10], "delay": [0, 3]}
    assert values_that_hold("baseline") == {"push": [0], "friction": [1], "payload": [0], "delay": [0]}


def test_the_pinned_fall_is_red_until_the_stance_is_wider(project):
    with_example(project, "locomotion")
    flags = "test_falls.py", "-k", "cases", "--episodes=4", "--policy-seed=3"
    assert project.run(*flags, "--policy=robust.pt").code == 1
    assert project.run(*flags, "--policy=robust.pt,act=stance:wider").code == 0


@pytest.mark.slow
def test_the_walking_trainer_learns_and_stamps(project):
    with_example(project, "locomotion")
    for updates in (1, 30):
        (project.path / f"after_{updates}").mkdir()
        words = [sys.executable, "train.py", f"--out=after_{updates}", f"--updates={updates}"]
        subprocess.run(words, cwd=project.path, env=environment(), check=True)
    project.run("test_walking.py", "--policy=after_30/robust.pt", "--compare=after_1/robust.pt", "-k", "together")
    # So early, it has learned to stay up, and does not go far yet.
    later, earlier = (project.evaluation()[side]["metrics"]["total_reward"] for side in ("result", "baseline"))
    assert later["low"] > 1.5 * earlier["high"]
    assert json.loads((project.path / "after_30/plain.pt.stamp.json").read_text())["task"] == "Walk"
