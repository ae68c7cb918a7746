import subprocess
import sys

from harness import environment
from toys import RULE


def test_the_printed_command_replays_the_episode_and_leaves_the_report_alone(project):
    project.write("evals dir/test_eval.py", RULE)
    project.write("conftest.py", "")
    run = project.run("--policy=toys:solves_87", "--policy-seed=3", "--policy-batch=7", "--episodes=120")
    before = (project.results / "report.json").read_bytes()
    command = run.commands()[0]
    replay = project.run(*command)
    number = command[0].rpartition("-")[2][:-1]
    (row,) = (row for row in project.rows() if row["episode"] == number)
    assert (replay.code, row["success"]) == (1, "false")
    assert replay.says(f"digest {row['digest']}", f"episode {number} missed 'forward'", '> episode.check("forward"')
    assert (project.results / "report.json").read_bytes() == before


def test_an_episode_that_succeeds_replays_green_and_writes_nothing(project):
    project.write("test_eval.py", RULE)
    assert project.run("test_eval.py::test_moves[episode-3]", "--policy=toys:solves_87").code == 0
    assert not project.results.exists()


def test_an_episode_past_the_last_says_how_to_reach_it(project):
    project.write("test_eval.py", RULE)
    run = project.run("test_eval.py::test_moves[episode-300]", "--policy=noop")
    assert run.code == 2
    assert run.says("Add --episodes=301")


def test_a_broken_rule_is_an_error_in_a_replay_too(project):
    project.write("test_eval.py", RULE.replace("episode.survived", "episode.survivd"))
    assert project.run("test_eval.py::test_moves[episode-3]", "--policy=noop").code == 2


def test_a_replay_does_not_drop_a_flags_gate(project):
    project.write("test_eval.py", RULE)
    run = project.run("test_eval.py::test_moves[episode-3]", "--policy=toys:solves_87", "--require-success=0.9")
    assert run.code == 1
    assert run.says("87 of 100")


def test_pdb_stops_among_the_rules_variables(project):
    project.write(
        "test_eval.py", RULE.replace('    episode.check("lasted"', '    mine = 6 * 7\n    episode.check("lasted"')
    )
    words = [sys.executable, "-m", "pytest", "test_eval.py::test_moves[episode-90]", "--policy=toys:solves_87", "--pdb"]
    typed = "p mine + 1000, episode.number\nc\n"
    run = subprocess.run(words, cwd=project.path, env=environment(), input=typed, capture_output=True, text=True)
    assert "(1042, 90)" in run.stdout
    assert run.returncode == 1
