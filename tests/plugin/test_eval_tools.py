"""EvalTools: their answers, how they are found, and how they reach the process that runs them."""

import json
import math
import random
import subprocess
import sys

import numpy as np
import pytest
from harness import slow

from pytest_policyeval import PolicyEvalError
from pytest_policyeval.reports.leaderboard.eval_tool import EvalTool, ToolResult, parse_result
from pytest_policyeval.run.eval_tools.discovery import describe_tools


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("SUCCESS, 0.5", ToolResult(0.5)),
        ("SUCCESS,0", ToolResult(0.0)),
        ("\n SUCCESS , -1.5e-3 \n", ToolResult(-0.0015)),
        ("SUCCESS, 2\r\nmean of 3, 1\r\n  indented\r\n", ToolResult(2.0, "mean of 3, 1\n  indented")),
        ("FAILURE,\nno data", ToolResult(None, "no data")),
        ("FAILURE, 0.5", ToolResult(None, "0.5")),
        ("FAILURE,", ToolResult(None, "it gave no reason.")),
    ],
)
def test_a_result_is_read(answer, expected):
    assert parse_result(answer) == expected


@pytest.mark.parametrize("number", ["", "nan", "-inf", "1e999", "1,5", "1,000", "1_0", "85%", "1 2", "\n1", "\u0663"])
def test_success_without_one_finite_number_is_a_failure(number):
    result = parse_result(f"SUCCESS, {number}")
    assert result.value is None
    assert "one finite number" in result.details


@pytest.mark.parametrize("answer", [None, 0.5, b"SUCCESS, 1", "", "0.5", "success, 1", "log\nSUCCESS, 1"])
def test_any_other_answer_is_a_failure_that_says_what_to_return(answer):
    result = parse_result(answer)
    assert result.value is None
    assert "format_result" in result.details


def test_fuzzed_answers_give_the_number_on_the_first_line_or_a_reason():
    rng = random.Random(0)
    pieces = ["SUCCESS", "FAILURE", "nan", "inf", "e999", "\r\n", *",, .-+e_0179\n\r\t\0\x85\u2028\u0663\ud800"]
    successes = 0
    for _ in range(20_000):
        answer = rng.choice(["", "SUCCESS,", "SUCCESS, 1"]) + "".join(rng.choices(pieces, k=rng.randrange(6)))
        first = answer.strip().replace("\r", "\n").split("\n")[0]
        fields = [field.strip() for field in first.split(",")]
        try:
            plain = len(fields) == 2 and fields[0] == "SUCCESS" and set(fields[1]) <= set("0123456789.+-e")
            expected = float(fields[1]) if plain and math.isfinite(float(fields[1])) else None
        except ValueError:
            expected = None
        result = parse_result(answer)
        assert result.value == expected, repr(answer)
        assert expected is not None or result.details.splitlines(), repr(answer)
        successes += expected is not None
    assert 1000 < successes < 19_000


@pytest.mark.parametrize("value", [0, 1 / 3, -5e-324, 1.7e308, np.float32(0.1), np.float64(2.5), np.int64(7)])
def test_format_result_keeps_every_digit(value):
    assert parse_result(EvalTool.format_result(value)).value == float(value)


@pytest.mark.parametrize("value", [math.nan, math.inf, np.float32("-inf")])
def test_format_result_refuses_what_is_not_finite(value):
    with pytest.raises(ValueError, match="finite"):
        EvalTool.format_result(value)


class Constant:
    def __init__(self, value, **attributes):
        vars(self).update(value=value, **attributes)

    def run_evaluation(self, results_dir):
        return f"SUCCESS, {self.value}"


def local_tool():
    class Local:
        def run_evaluation(self, results_dir):
            return "SUCCESS, 1"

    return Local


@pytest.mark.parametrize(
    ("tools", "cause"),
    [
        ("eval/eval_tool.py", "run_evaluation"),
        ([len], "run_evaluation"),
        ([EvalTool], "EvalTool is not one"),
        ([Constant], "takes arguments"),
        ([local_tool()], "top of a module"),
        ([Constant(lambda: 1)], "can be pickled"),
        ([Constant(1, better="max")], "'higher', 'lower'"),
        ([Constant(1, primary_metric=3)], "must be a name"),
        ([Constant(1, primary_metric="m"), Constant(2, primary_metric="m")], "two tools"),
    ],
)
def test_bad_tools_are_refused_at_collection(tools, cause, tmp_path):
    with pytest.raises(PolicyEvalError, match=cause):
        describe_tools(tools, tmp_path / "test_it.py")


@pytest.mark.parametrize(("source", "cause"), [("x = 1", "defines no class"), ("1 / 0", "ZeroDivisionError")])
def test_a_broken_tool_file_is_refused_unless_the_marker_lists_its_tools(source, cause, project):
    assert describe_tools(None, project.path / "test_it.py") == ()
    project.write("eval/eval_tool.py", source)
    with pytest.raises(PolicyEvalError, match=cause):
        describe_tools(None, project.path / "test_it.py")
    assert describe_tools([], project.path / "test_it.py") == ()


def test_finding_and_scoring_tools_imports_no_heavy_library():
    code = "import sys, pytest_policyeval.run.eval_tools.scoring\n"
    code += "assert not {'numpy', 'torch', 'mujoco'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


MARKED = """
import csv, json, os, sys
import pytest
from pytest_policyeval import EvalTool
from toys import Slider
{definitions}
pytestmark = pytest.mark.policyeval(task=Slider(), episodes=8, batch=4, {keywords})

@pytest.mark.success_rule
def test_moves(episode):
    episode.check("forward", episode.final["v"] > 0)
"""

TOOLS = """
class Steps(EvalTool):
    primary_metric, better = "steps", "lower"

    def run_evaluation(self, results_dir):
        with open("calls.txt", "a") as file:
            file.write("call\\n")
        os.chdir(results_dir)
        with open("episodes.csv") as file:
            return self.format_result(sum(int(row["steps"]) for row in csv.DictReader(file))) + "\\nall\\nepisodes"

class Scaled:
    def __init__(self, by):
        self.by = by

    def run_evaluation(self, results_dir):
        with open(results_dir + "/report.json") as file:
            return f"SUCCESS, {self.by * len(json.load(file)['evaluations'])}"

@pytest.mark.policyeval(task={"again": Slider()}, episodes=2, batch=2, tools=[Steps, Scaled(3)])
class TestAgain:
    def test_ran(self, evaluation):
        assert len(evaluation.episodes) == 2
"""

BESIDE = """
class EvalTool:
    def run_evaluation(self, results_dir):
        return "SUCCESS, {}"
"""


def run(project, *arguments):
    outcome = project.run("--policy=toys:solves_100", "--policy-leaderboard=board.json", *arguments)
    board = project.path / "board.json"
    return outcome, {e["primary_metric"]: e for e in json.loads(board.read_text())} if board.exists() else {}


@pytest.mark.parametrize("arguments", [(), slow(("-n", 2))], ids=["serial", "xdist"])
def test_tools_in_the_test_module_run_once_on_the_finished_results(project, arguments):
    project.write("checks/test_it.py", MARKED.format(definitions=TOOLS, keywords="tools=[Steps, Scaled(2)]"))
    project.write("conftest.py", "")
    outcome, entries = run(project, *arguments)
    assert outcome.code == 0
    assert {name: e["metric"] for name, e in entries.items()} == {"steps": 100, "Scaled(by=2)": 4, "Scaled(by=3)": 6}
    assert (project.path / "calls.txt").read_text() == "call\n"
    assert outcome.says("EvalTool steps: 100.0 (lower is better)")
    meta = entries["steps"]["meta"]
    assert (meta["better"], meta["eval_details"], meta["episodes"]) == ("lower", "all\nepisodes", 10)
    assert (meta["run_id"], meta["evaluations"]) == (project.report()["run_id"], ["Slider", "again"])


def test_files_of_one_name_in_different_folders_keep_their_own_tools(project):
    for number, folder in enumerate("ab"):
        project.write(f"{folder}/test_it.py", MARKED.format(definitions="", keywords=""))
        project.write(f"{folder}/eval/eval_tool.py", BESIDE.format(number))
    project.write("c/test_it.py", MARKED.format(definitions=BESIDE.format(2), keywords="tools=EvalTool"))
    outcome, entries = run(project, "-n", 1, "--import-mode=importlib", "-o", "pythonpath=.")
    assert outcome.code == 0
    assert {name: e["metric"] for name, e in entries.items()} == {"a/EvalTool": 0, "b/EvalTool": 1, "EvalTool": 2}


FAILING = """
class Declines:
    def run_evaluation(self, results_dir):
        return "FAILURE,\\nno \\x1b[2Jcontacts"

class NotFinite(EvalTool):
    def run_evaluation(self, results_dir):
        return self.format_result(float("nan"))

class Exits:
    def run_evaluation(self, results_dir):
        sys.exit(0)

class Works:
    def run_evaluation(self, results_dir):
        return "SUCCESS, 1"
"""


def test_a_failed_tool_is_reported_and_writes_no_entry(project):
    project.write(
        "test_it.py", MARKED.format(definitions=FAILING, keywords="tools=[Declines, NotFinite, Exits, Works]")
    )
    outcome, entries = run(project)
    assert list(entries) == ["Works"]
    assert outcome.says("Declines failed: no \\x1b[2Jcontacts", "must be a finite number", "SystemExit")
