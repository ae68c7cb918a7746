"""A marker's EvalTools: described where tests are collected, and run by the controller, perhaps in another process."""

from __future__ import annotations

import hashlib
import inspect
import os
import pickle
import reprlib
import sys
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_policyeval.base.errors import PolicyEvalError, choices, error_context
from pytest_policyeval.base.formatting import printable
from pytest_policyeval.reports.leaderboard.eval_tool import ToolResult, parse_result
from pytest_policyeval.reports.leaderboard.file import DIRECTIONS, SUCCESS_RATE, Score, append_entries, entry_of

from .transport import Described, as_collected, class_name, module_in, pickled, unpickled

if TYPE_CHECKING:
    from pytest_policyeval.results.summary import RunSummary

_BESIDE = Path("eval", "eval_tool.py")
_DETAIL_LINES_SHOWN = 20

# Text for the terminal, and whether it tells of a failure.
Line = tuple[str, bool]


def describe_tools(tools: object, test_file: Path) -> tuple[bytes, ...]:
    """Plain data from which `score_run` builds the marker's tools again."""
    if tools is None:
        # CORNET calls every such class EvalTool, so only the folder tells them apart.
        prefix, listed = f"{test_file.parent.name}/", _tools_in(test_file.parent / _BESIDE)
    else:
        prefix, listed = "", list(tools) if isinstance(tools, list | tuple) else [tools]
    described: dict[Described, str] = {}
    for tool in listed:
        _check(tool)
        name = _default_name(tool)
        name = prefix + name if name == "EvalTool" else name
        described[Described(name, pickled(tool), tuple(sys.path))] = _metric(tool, name)[0]
    if shared := _repeated(described.values()):
        raise PolicyEvalError(f"two tools name their metric {shared[0]!r}. Give each its own primary_metric.")
    return tuple(pickle.dumps(each) for each in described)


def score_run(run: RunSummary, results: Path, leaderboard: Path | None) -> list[Line]:
    """Run each distinct tool once on the written results, and append what they found to the leaderboard."""
    if any(gate.status == "failed" and not gate.is_on_the_policy for each in run.evaluations for gate in each.gates):
        return [("The evaluation failed --policy-verify, so the run is not scored.", True)] if leaderboard else []
    results = results.absolute()
    listed: list[Described] = [pickle.loads(packed) for each in run.evaluations for packed in each.plan.tools]
    if tools := {(each.name, each.pickled): each for each in listed}:
        scores, lines = _run_tools(tools.values(), run, results)
    else:
        scores, lines = _success_rate(run) if leaderboard else ([], [])
    if leaderboard is not None:
        append_entries(leaderboard, [entry_of(score, run, results) for score in scores])
        outcome = f"added {', '.join(score.name for score in scores)} to" if scores else "nothing was added to"
        lines.append((f"Leaderboard: {outcome} {leaderboard}", False))
    return [(printable(text), failed) for text, failed in lines]


# Describing


def _tools_in(file: Path) -> list[object]:
    if not file.is_file():
        return []
    with error_context(f"{file} could not be imported"):
        module = module_in(f"policyeval_tool_{hashlib.sha256(os.fsencode(file)).hexdigest()[:12]}", str(file))
    classes = {name: value for name, value in vars(module).items() if isinstance(value, type) and _is_tool(value)}
    own = {name: cls for name, cls in classes.items() if cls.__module__ == module.__name__}
    if "EvalTool" in (own or classes):
        return [classes["EvalTool"]]
    if not own:
        raise PolicyEvalError(
            f"{file} defines no class with a run_evaluation method. Add one, or give the marker tools=[] to ignore it."
        )
    return [cls for cls in own.values() if not any(cls in other.__mro__[1:] for other in own.values())]


def _is_tool(tool: object) -> bool:
    return callable(getattr(tool, "run_evaluation", None)) and not inspect.isabstract(tool)


def _check(tool: Any) -> None:
    if not _is_tool(tool):
        shown = tool.__qualname__ if isinstance(tool, type) else reprlib.repr(tool)
        raise PolicyEvalError(
            f"tools lists classes or instances that define run_evaluation(results_dir), and {shown} is not one."
        )
    if isinstance(tool, type):
        try:
            # Some classes that are written in C have no signature.
            with suppress(ValueError):
                inspect.signature(tool).bind()
        except TypeError:
            name = tool.__qualname__
            raise PolicyEvalError(f"the tool {name} takes arguments. List an instance: tools=[{name}(...)].") from None


def _default_name(tool: object) -> str:
    """An instance's settings are part of it: Percentile(q=50) must not be ranked against Percentile(q=99)."""
    state = {} if isinstance(tool, type) else getattr(tool, "__dict__", {})
    settings = [
        f"{key}={value!r}"
        for key, value in state.items()
        if isinstance(value, str | int | float) and not key.startswith("_") and key != "better"
    ]
    return class_name(tool) + (f"({', '.join(settings)})" if settings else "")


def _metric(tool: object, default_name: str) -> tuple[str, str | None]:
    """The name and the direction. A property has no value until the class is instantiated."""
    given = (getattr(tool, key, None) for key in ("primary_metric", "better"))
    name, better = (None if inspect.isdatadescriptor(value) else value for value in given)
    if not (name is None or (isinstance(name, str) and name.strip())):
        raise PolicyEvalError(f"{class_name(tool)}.primary_metric must be a name, not {name!r}.")
    if not (better is None or (isinstance(better, str) and better in DIRECTIONS)):
        raise PolicyEvalError(f"{class_name(tool)}.better must be one of {choices(DIRECTIONS)}, not {better!r}.")
    return name or default_name, better


def _repeated(names: Iterable[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]


# Scoring


def _run_tools(tools: Iterable[Described], run: RunSummary, results: Path) -> tuple[list[Score], list[Line]]:
    outcomes = [_run_tool(tool, results) for tool in tools]
    shared = _repeated(name for name, *_ in outcomes)
    scores: list[Score] = []
    lines: list[Line] = []
    for name, better, tool, result in outcomes:
        if name in shared and result.value is not None:
            result = ToolResult(None, "another tool's metric has the same name. Give each its own primary_metric.")
        details = result.details.splitlines()
        if result.value is None:
            lines.append((f"EvalTool {name} failed: {details.pop(0)}", True))
        else:
            scores.append(Score(name, result.value, better, run.evaluations, tool, details=result.details))
            lines.append((f"EvalTool {name}: {result.value!r}" + (f" ({better} is better)" if better else ""), False))
        if len(details) > _DETAIL_LINES_SHOWN:
            details[_DETAIL_LINES_SHOWN:] = [f"and {len(details) - _DETAIL_LINES_SHOWN:,} more"]
        lines += [(f"  {text}", result.value is None) for text in details]
    return scores, lines


def _run_tool(described: Described, results: Path) -> tuple[str, str | None, str | None, ToolResult]:
    """The metric's name and direction, the class's name, and the answer."""
    name = described.name
    try:
        with as_collected(described.search_path):
            with error_context("it could not be built"):
                tool = unpickled(described)
                tool = tool() if isinstance(tool, type) else tool
                name, better = _metric(tool, name)
            with error_context("run_evaluation raised"):
                return name, better, class_name(tool), parse_result(tool.run_evaluation(str(results)))
    except PolicyEvalError as error:
        return name, None, None, ToolResult(None, str(error))


def _success_rate(run: RunSummary) -> tuple[list[Score], list[Line]]:
    from pytest_policyeval.results.result import sample_rate
    from pytest_policyeval.stats.samples import Sample

    evaluations = [each for each in run.evaluations if each.policy.success is not None]
    if not evaluations:
        return [], [("There is no success rule and no EvalTool, so this run has no number to rank.", False)]
    rows = [row for each in evaluations for row in each.policy.rows]
    pooled = sample_rate(Sample.by_seed((row.seed, bool(row.success)) for row in rows))
    score = Score(SUCCESS_RATE, pooled.rate, "higher", evaluations, interval=(pooled.low, pooled.high))
    return [score], [(f"{SUCCESS_RATE} on {', '.join(each.plan.name for each in evaluations)}: {pooled}", False)]
