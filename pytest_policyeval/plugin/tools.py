"""A marker's EvalTools: described where tests are collected, and run by the controller, perhaps in another process."""

from __future__ import annotations

import hashlib
import importlib.util
import inspect
import io
import os
import pickle
import reprlib
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import chdir, contextmanager, suppress
from dataclasses import replace
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from ..records.errors import PolicyEvalError, blaming, choices
from ..records.plan import RunPlan
from ..records.text import printable
from ..reports.eval_tool import ToolResult, parse_result
from ..reports.leaderboard import DIRECTIONS, SUCCESS_RATE, Score, append_entries, entry_of
from .remotes import moved

if TYPE_CHECKING:
    from ..evaluation.summary import RunSummary

_BESIDE = Path("eval", "eval_tool.py")
_DETAIL_LINES_SHOWN = 20

# Text for the terminal, and whether it tells of a failure.
Line = tuple[str, bool]


class _Described(NamedTuple):
    # The metric's name, unless the tool gives one.
    name: str
    pickled: bytes
    # sys.path as collection left it. The controller's lacks the folders of the test files.
    search_path: tuple[str, ...]
    # From a remote worker: the project's folder there, and on the controller.
    move: tuple[str, str] | None = None


def describe_tools(tools: object, test_file: Path) -> tuple[bytes, ...]:
    """Plain data from which `score_run` builds the marker's tools again."""
    if tools is None:
        # CORNET calls every such class EvalTool, so only the folder tells them apart.
        prefix, listed = f"{test_file.parent.name}/", _tools_in(test_file.parent / _BESIDE)
    else:
        prefix, listed = "", list(tools) if isinstance(tools, list | tuple) else [tools]
    described: dict[_Described, str] = {}
    for tool in listed:
        _check(tool)
        name = _default_name(tool)
        name = prefix + name if name == "EvalTool" else name
        described[_Described(name, _pickled(tool), tuple(sys.path))] = _metric(tool, name)[0]
    if shared := _repeated(described.values()):
        raise PolicyEvalError(f"two tools name their metric {shared[0]!r}. Give each its own primary_metric.")
    return tuple(pickle.dumps(each) for each in described)


def with_tools_moved(plan: RunPlan, old: str, new: str) -> RunPlan:
    """A remote worker's plan, with tools that the controller builds from its own copy of the project."""

    def move(packed: bytes) -> bytes:
        tool: _Described = pickle.loads(packed)
        own = (entry for entry in tool.search_path if Path(entry).is_relative_to(old))
        return pickle.dumps(tool._replace(search_path=moved(tuple(own), old, new), move=(old, new)))

    return replace(plan, evaluations=tuple(replace(e, tools=tuple(map(move, e.tools))) for e in plan.evaluations))


def score_run(run: RunSummary, results: Path, leaderboard: Path | None) -> list[Line]:
    """Run each distinct tool once on the written results, and append what they found to the leaderboard."""
    results = results.absolute()
    listed: list[_Described] = [pickle.loads(packed) for each in run.evaluations for packed in each.plan.tools]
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
    with blaming(f"{file} could not be imported"):
        module = _module(f"policyeval_tool_{hashlib.sha256(os.fsencode(file)).hexdigest()[:12]}", str(file))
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


def _class_name(tool: object) -> str:
    return (tool if isinstance(tool, type) else type(tool)).__name__


def _default_name(tool: object) -> str:
    """An instance's settings are part of it: Percentile(q=50) must not be ranked against Percentile(q=99)."""
    state = {} if isinstance(tool, type) else getattr(tool, "__dict__", {})
    settings = [
        f"{key}={value!r}"
        for key, value in state.items()
        if isinstance(value, str | int | float) and not key.startswith("_") and key != "better"
    ]
    return _class_name(tool) + (f"({', '.join(settings)})" if settings else "")


def _metric(tool: object, default_name: str) -> tuple[str, str | None]:
    """The name and the direction. A property has no value until the class is instantiated."""
    given = (getattr(tool, key, None) for key in ("primary_metric", "better"))
    name, better = (None if inspect.isdatadescriptor(value) else value for value in given)
    if not (name is None or (isinstance(name, str) and name.strip())):
        raise PolicyEvalError(f"{_class_name(tool)}.primary_metric must be a name, not {name!r}.")
    if not (better is None or (isinstance(better, str) and better in DIRECTIONS)):
        raise PolicyEvalError(f"{_class_name(tool)}.better must be one of {choices(DIRECTIONS)}, not {better!r}.")
    return name or default_name, better


def _repeated(names: Iterable[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]


# From one process to another


def _pickled(tool: object) -> bytes:
    buffer = io.BytesIO()
    try:
        _Pickler(buffer).dump(tool)
    except Exception as error:
        raise PolicyEvalError(
            f"the tool {_class_name(tool)} cannot be sent to the process that runs it: {error}. Define its class at "
            "the top of a module, and keep only what can be pickled on an instance."
        ) from None
    return buffer.getvalue()


class _Pickler(pickle.Pickler):
    """Names classes and functions by their file too: a test module's name alone may not be importable, or unique."""

    def persistent_id(self, thing: Any) -> tuple[str, str, str] | None:
        if not (isinstance(thing, type) or inspect.isfunction(thing)):
            return None
        module = sys.modules.get(thing.__module__)
        if (file := getattr(module, "__file__", None)) is None:
            return None
        if _member(module, thing.__qualname__) is not thing:
            raise pickle.PicklingError(f"{thing.__qualname__} cannot be imported from {thing.__module__}")
        return thing.__module__, file, thing.__qualname__


class _Unpickler(pickle.Unpickler):
    def __init__(self, described: _Described) -> None:
        super().__init__(io.BytesIO(described.pickled))
        self._move = described.move

    def persistent_load(self, reference: tuple[str, str, str]) -> object:
        name, file, qualname = reference
        if self._move is None:
            module = _module(name, file)
        elif Path(file).is_relative_to(self._move[0]) and "site-packages" not in file:
            module = _module(name, file := moved(file, *self._move))
        else:
            module = importlib.import_module(name)
        if (found := _member(module, qualname)) is None:
            raise PolicyEvalError(f"{file} no longer defines {qualname}.")
        return found


def _member(module: object, qualname: str) -> object:
    return reduce(lambda holder, name: getattr(holder, name, None), qualname.split("."), module)


def _module(name: str, file: str) -> ModuleType:
    """The module in this file: by its name where that leads to the file, and otherwise from the file itself."""
    taken, origin = name in sys.modules, getattr(sys.modules.get(name), "__file__", None)
    with suppress(ImportError):
        if not taken and (found := importlib.util.find_spec(name)) is not None:
            taken, origin = True, found.origin
    if origin and os.path.realpath(origin) == os.path.realpath(file):
        return importlib.import_module(name)
    if taken:
        return _module(f"{name}_", file)
    spec = importlib.util.spec_from_file_location(name, file)
    if spec is None or spec.loader is None:
        raise PolicyEvalError(f"{file} is not a Python module.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


@contextmanager
def _as_collected(search_path: Sequence[str]) -> Iterator[None]:
    """Imports work as they did in the test file, and a tool that changes folder does not move the leaderboard."""
    before = sys.path[:]
    sys.path[:] = dict.fromkeys([*search_path, *before])
    try:
        with chdir(os.curdir):
            yield
    finally:
        sys.path[:] = before


# Scoring


def _run_tools(tools: Iterable[_Described], run: RunSummary, results: Path) -> tuple[list[Score], list[Line]]:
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


def _run_tool(described: _Described, results: Path) -> tuple[str, str | None, str | None, ToolResult]:
    """The metric's name and direction, the class's name, and the answer."""
    name = described.name
    try:
        with _as_collected(described.search_path):
            with blaming("it could not be built"):
                tool = _Unpickler(described).load()
                tool = tool() if isinstance(tool, type) else tool
                name, better = _metric(tool, name)
            with blaming("run_evaluation raised"):
                return name, better, _class_name(tool), parse_result(tool.run_evaluation(str(results)))
    except PolicyEvalError as error:
        return name, None, None, ToolResult(None, str(error))


def _success_rate(run: RunSummary) -> tuple[list[Score], list[Line]]:
    from ..evaluation.results import rate_of

    judged = [(each, rate) for each in run.evaluations if (rate := each.policy.success) is not None]
    if not judged:
        return [], [("There is no success rule and no EvalTool, so this run has no number to rank.", False)]
    pooled = rate_of(sum(rate.count for _, rate in judged), sum(rate.n for _, rate in judged))
    evaluations = [each for each, _ in judged]
    score = Score(SUCCESS_RATE, pooled.rate, "higher", evaluations, interval=(pooled.low, pooled.high))
    return [score], [(f"{SUCCESS_RATE} on {', '.join(each.plan.name for each in evaluations)}: {pooled}", False)]
