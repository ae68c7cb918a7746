"""The controller uses this module to run EvalTools on a finished run, and to fill the leaderboard."""

from __future__ import annotations

import pickle
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from pytest_policyeval.base.errors import PolicyEvalError, error_context
from pytest_policyeval.base.formatting import printable
from pytest_policyeval.reports.leaderboard.eval_tool import ToolResult, parse_result
from pytest_policyeval.reports.leaderboard.file import SUCCESS_RATE, Score, append_entries, entry_of

from .discovery import ToolMetric, metric_of, repeated_names
from .transport import PackedTool, tool_class_name, tool_environment, unpickle_tool

if TYPE_CHECKING:
    from pytest_policyeval.results.summary import RunSummary

_DETAIL_LINES_SHOWN = 20
_NAME_CLASH = ToolResult(None, "another tool's metric has the same name. Give each its own primary_metric.")


class ScoreLine(NamedTuple):
    """This is one line for the terminal, and whether it reports a failure."""

    text: str
    failed: bool = False


@dataclass(frozen=True)
class _Scoring:
    """This holds the scores for the leaderboard, and the lines that tell the user about them."""

    scores: list[Score] = field(default_factory=list)
    lines: list[ScoreLine] = field(default_factory=list)


@dataclass(frozen=True)
class _ToolRun:
    """This is the outcome of running one tool. `class_name` is None if the tool raised."""

    metric: ToolMetric
    class_name: str | None
    result: ToolResult


def score_run(run: RunSummary, results: Path, leaderboard: Path | None) -> list[ScoreLine]:
    """Run each distinct tool once, add the scores to the leaderboard, and return what to print.

    Args:
        run: The finished run. If it has no tools, its score is its success rate.
        results: The folder to which the run's results have been written.
        leaderboard: The leaderboard's file, or None to only print the tools' results.
    """
    if _failed_verification(run):
        if leaderboard is None:
            return []
        return [ScoreLine("The evaluation failed --policy-verify, so the run is not scored.", failed=True)]

    results = results.absolute()
    tools = _distinct_tools(run)
    if tools:
        scoring = _score_with_tools(tools, run, results)
    elif leaderboard is not None:
        scoring = _score_success_rate(run)
    else:
        return []

    lines = list(scoring.lines)
    if leaderboard is not None:
        append_entries(leaderboard, [entry_of(score, run, results) for score in scoring.scores])
        lines.append(_leaderboard_line(scoring.scores, leaderboard))
    return [ScoreLine(printable(line.text), line.failed) for line in lines]


def _failed_verification(run: RunSummary) -> bool:
    for evaluation in run.evaluations:
        for gate in evaluation.gates:
            if gate.status == "failed" and not gate.is_on_the_policy:
                return True
    return False


def _distinct_tools(run: RunSummary) -> list[PackedTool]:
    tools = {}
    for evaluation in run.evaluations:
        for pickled in evaluation.plan.tools:
            tool: PackedTool = pickle.loads(pickled)
            tools[tool.name, tool.pickled] = tool
    return list(tools.values())


def _score_with_tools(tools: list[PackedTool], run: RunSummary, results: Path) -> _Scoring:
    tool_runs = [_run_tool(tool, results) for tool in tools]
    repeated = repeated_names(tool_run.metric.name for tool_run in tool_runs)
    scoring = _Scoring()
    for tool_run in tool_runs:
        name, better = tool_run.metric
        if name in repeated and tool_run.result.value is not None:
            tool_run = replace(tool_run, result=_NAME_CLASH)
        result = tool_run.result
        if result.value is not None:
            score = Score(name, result.value, better, run.evaluations, tool_run.class_name, details=result.details)
            scoring.scores.append(score)
        scoring.lines.extend(_result_lines(tool_run.metric, result))
    return scoring


def _run_tool(packed: PackedTool, results: Path) -> _ToolRun:
    metric = ToolMetric(packed.name, None)
    try:
        with tool_environment(packed.search_path):
            with error_context("it could not be built"):
                tool = unpickle_tool(packed)
                if isinstance(tool, type):
                    tool = tool()
                metric = metric_of(tool, packed.name)
            with error_context("run_evaluation raised"):
                result = parse_result(tool.run_evaluation(str(results)))
    except PolicyEvalError as error:
        return _ToolRun(metric, None, ToolResult(None, str(error)))
    return _ToolRun(metric, tool_class_name(tool), result)


def _result_lines(metric: ToolMetric, result: ToolResult) -> list[ScoreLine]:
    failed = result.value is None
    details = result.details.splitlines()
    if failed:
        headline = f"EvalTool {metric.name} failed: {details.pop(0)}"
    else:
        headline = f"EvalTool {metric.name}: {result.value!r}"
        if metric.better:
            headline += f" ({metric.better} is better)"

    hidden = len(details) - _DETAIL_LINES_SHOWN
    if hidden > 0:
        details = [*details[:_DETAIL_LINES_SHOWN], f"and {hidden:,} more"]
    return [ScoreLine(headline, failed)] + [ScoreLine(f"  {text}", failed) for text in details]


def _score_success_rate(run: RunSummary) -> _Scoring:
    # These import numpy, which a pytest run without evaluations should not have to load.
    from pytest_policyeval.results.result import sample_rate
    from pytest_policyeval.stats.samples import Sample

    evaluations = [each for each in run.evaluations if each.policy.success is not None]
    if not evaluations:
        text = "There is no success rule and no EvalTool, so this run has no number to rank."
        return _Scoring(lines=[ScoreLine(text)])

    rows = [row for evaluation in evaluations for row in evaluation.policy.rows]
    pooled = sample_rate(Sample.by_seed((row.seed, bool(row.success)) for row in rows))
    score = Score(SUCCESS_RATE, pooled.rate, "higher", evaluations, interval=(pooled.low, pooled.high))
    names = ", ".join(evaluation.plan.name for evaluation in evaluations)
    return _Scoring([score], [ScoreLine(f"{SUCCESS_RATE} on {names}: {pooled}")])


def _leaderboard_line(scores: list[Score], leaderboard: Path) -> ScoreLine:
    if not scores:
        return ScoreLine(f"Leaderboard: nothing was added to {leaderboard}")
    names = ", ".join(score.name for score in scores)
    return ScoreLine(f"Leaderboard: added {names} to {leaderboard}")
