"""The whole output of a pytest run with many evaluations."""

import math
import shutil

from harness import SUPPORT
from search_toys import marked

from pytest_policyeval.cli.main import main

SUITE = """
import pytest
from toys import *

class Short(Slider):
    time_limit = 0.1

names = [f"task-{{number:03}}" for number in range({tasks})]
baseline = Solves(1000)
policies = dict.fromkeys(names, Solves(1000)) | dict.fromkeys(names[:{failing}], solves_0)
pytestmark = pytest.mark.policyeval(
    task=dict.fromkeys(names, Short()), policy=policies, episodes={episodes}, seeds="independent"
)

@pytest.mark.success_rule
def test_moves(episode):
    episode.check("forward", episode.final["v"] > 0)
"""
GATE = "def test_gate(evaluation): evaluation.require_success(0.9)"


def write_suite(project, *gates, tasks=11, failing=2, episodes=4):
    text = SUITE.format(tasks=tasks, failing=failing, episodes=episodes)
    project.write("test_eval.py", text, *gates)


def run_narrow(project, *flags):
    # On CI, pytest would not cut the lines of its short summary.
    return project.run("--policy-spot-check=off", *flags, COLUMNS="80", CI="", BUILD_NUMBER="")


def rows_on_screen(output):
    return sum(max(1, math.ceil(len(line) / 80)) for line in output.splitlines())


def progress_letters(output):
    (line,) = [line for line in output.splitlines() if line.startswith("test_eval.py ")]
    return line.split()[1]


def test_130_tasks_of_which_10_fail_print_fewer_than_200_lines(project):
    write_suite(project, GATE, tasks=130, failing=10)
    run = run_narrow(project)
    assert run.code == 1
    assert run.says("FAILED: 10 of 130 gates failed.", "no traceback is shown for 10 failed gates")
    assert run.says("10 failed, 600 passed, 40 missed")
    assert "= FAILURES =" not in run.output
    assert run.output.count("FAILED test_eval.py::test_gate") == 10
    # The 520 episodes have five letters. At the default of 100 episodes, there would be two more lines of them.
    assert progress_letters(run.output).startswith("m....FFFFFFFFFF.")
    assert rows_on_screen(run.output) < 200 - 2


def test_with_a_baseline_and_two_gates_they_still_do(project):
    # With fewer episodes, no task could be worse at its share of the run's level.
    write_suite(project, GATE, tasks=130, failing=10, episodes=14)
    run = run_narrow(project, "--compare=test_eval:baseline", "--fail-if-worse", "-k", "not moves")
    assert run.code == 1
    assert run.says("FAILED: 21 of 261 gates failed.", "Against the baseline: 10 worse, 0 better, 120 with no clear")
    assert rows_on_screen(run.output) < 200 - 2


def test_the_offered_command_replays_a_failure(project):
    write_suite(project, GATE)
    replay = project.run(*run_narrow(project).commands()[0])
    assert replay.code == 1
    assert replay.says("REPLAY task-000 episode")


def test_v_prints_every_report_letter_and_traceback(project):
    write_suite(project, GATE)
    run = run_narrow(project, "-v")
    assert run.output.count("WHAT WAS TESTED") == 11
    assert run.says("= FAILURES =", "MISSED")
    assert not run.says("no traceback is shown")


def test_ten_evaluations_are_printed_in_full(project):
    write_suite(project, GATE, tasks=10)
    run = run_narrow(project)
    assert run.output.count("WHAT WAS TESTED") == 10
    assert run.says("= FAILURES =")
    assert progress_letters(run.output) == "m" * 8 + "." * 32 + "FF" + "." * 8


def test_other_failures_keep_a_traceback_under_xdist(project):
    broken = "def test_broken(evaluation): (() if evaluation.success.rate == 1 else {})[0]"
    write_suite(project, GATE, broken, "def test_ordinary(): assert 1 == 2")
    run = run_narrow(project, "-n1")
    assert run.output.count("_ test_broken[") == 2
    assert run.says("_ test_ordinary _", "IndexError", "KeyError", "no traceback is shown for 11 failed gates")
    assert "_ test_gate[" not in run.output
    assert "mmmm" not in run.output


def test_searches_sweeps_and_pinned_cases_are_shown(project):
    write_suite(project, failing=0)
    shutil.copy(SUPPORT / "search_toys.py", project.path)
    sweep = "def test_sweep(evaluation): evaluation.sweep('push', episodes=4)"
    project.write("test_ledge.py", marked(), sweep)
    run = run_narrow(project, "--policy-search=512")
    assert run.says("policyeval: 12 evaluations", "SEARCH Ledge: The search found a failure", "SWEEPS Ledge: push")
    assert run.says("policyeval pin policyeval-results --evaluation=Ledge --case=")

    (ledge,) = [each for each in project.report()["evaluations"] if each["name"] == "Ledge"]
    case = ledge["searches"][0]["cases"][0]["name"]
    assert main(["pin", str(project.results), f"--case={case}", f"--to={project.path / 'falls.json'}"]) == 0
    project.write("test_ledge.py", marked("cases='falls.json'"))
    run = run_narrow(project)
    assert run.says(f"PINNED CASES THAT FAIL Ledge: {case} pytest 'test_ledge.py::cases[{case}]'")


def test_compare_prints_the_same_overview(project, capsys):
    write_suite(project)
    run_narrow(project)
    capsys.readouterr()
    arguments = ["compare", str(project.results), str(project.results)]
    assert main(arguments) == 0
    output = capsys.readouterr().out
    assert "policyeval: 11 evaluations" in output
    assert "WHAT WAS TESTED" not in output
    assert main([*arguments, "-v"]) == 0
    assert capsys.readouterr().out.count("WHAT WAS TESTED") == 11
