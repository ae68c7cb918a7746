"""This module finds and checks a marker's EvalTools, in the process that collects the tests."""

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
from typing import Any, NamedTuple

from pytest_policyeval.base.errors import PolicyEvalError, choices, error_context
from pytest_policyeval.reports.leaderboard.file import DIRECTIONS

from .transport import PackedTool, import_file, pickle_tool, tool_class_name

# A marker without `tools` uses this file, relative to the test file's folder.
_DEFAULT_FILE = Path("eval", "eval_tool.py")
# CORNET gives every tool's class this name.
_CONVENTIONAL_NAME = "EvalTool"


class ToolMetric(NamedTuple):
    """This is the name of a tool's metric, and whether "higher" or "lower" is better, if it says."""

    name: str
    better: str | None


def describe_tools(tools: object, test_file: Path) -> tuple[bytes, ...]:
    """Check a marker's tools, and return a pickled `PackedTool` for each distinct one.

    Args:
        tools: The marker's `tools`: a class, an instance, or a list of them. With None, they are
            taken from `eval/eval_tool.py` beside the test file, if that exists.
        test_file: The file that holds the marker.

    Raises:
        PolicyEvalError: A tool is not valid, or two tools give their metrics the same name.
    """
    metric_names: dict[PackedTool, str] = {}
    for tool in _list_tools(tools, test_file):
        _check_tool(tool)
        name = _default_name(tool)
        if tools is None and name == _CONVENTIONAL_NAME:
            # Only the folder tells such classes apart.
            name = f"{test_file.parent.name}/{name}"
        packed = PackedTool(name, pickle_tool(tool), tuple(sys.path))
        metric_names[packed] = metric_of(tool, name).name

    repeated = repeated_names(metric_names.values())
    if repeated:
        raise PolicyEvalError(f"two tools name their metric {repeated[0]!r}. Give each its own primary_metric.")
    return tuple(pickle.dumps(packed) for packed in metric_names)


def metric_of(tool: object, default_name: str) -> ToolMetric:
    """Read and check a tool's `primary_metric` and `better`."""
    name = _read_attribute(tool, "primary_metric")
    better = _read_attribute(tool, "better")
    class_name = tool_class_name(tool)
    if name is not None and not (isinstance(name, str) and name.strip()):
        raise PolicyEvalError(f"{class_name}.primary_metric must be a name, not {name!r}.")
    if better is not None and not (isinstance(better, str) and better in DIRECTIONS):
        raise PolicyEvalError(f"{class_name}.better must be one of {choices(DIRECTIONS)}, not {better!r}.")
    return ToolMetric(name or default_name, better)


def repeated_names(names: Iterable[str]) -> list[str]:
    """Return the names that occur more than once."""
    return [name for name, count in Counter(names).items() if count > 1]


def _list_tools(tools: object, test_file: Path) -> list[object]:
    if tools is None:
        return _tools_in_file(test_file.parent / _DEFAULT_FILE)
    if isinstance(tools, list | tuple):
        return list(tools)
    return [tools]


def _tools_in_file(file: Path) -> list[object]:
    if not file.is_file():
        return []
    path_hash = hashlib.sha256(os.fsencode(file)).hexdigest()[:12]
    with error_context(f"{file} could not be imported"):
        module = import_file(f"policyeval_tool_{path_hash}", str(file))

    classes = {}
    for name, value in vars(module).items():
        if isinstance(value, type) and _is_tool(value):
            classes[name] = value
    defined_here = {name: cls for name, cls in classes.items() if cls.__module__ == module.__name__}

    # An imported class named EvalTool counts only if the file defines no tool of its own.
    if _CONVENTIONAL_NAME in (defined_here or classes):
        return [classes[_CONVENTIONAL_NAME]]
    if not defined_here:
        raise PolicyEvalError(
            f"{file} defines no class with a run_evaluation method. Add one, or give the marker tools=[] to ignore it."
        )
    base_classes: list[type] = []
    for cls in defined_here.values():
        base_classes.extend(cls.__mro__[1:])
    return [cls for cls in defined_here.values() if cls not in base_classes]


def _is_tool(tool: object) -> bool:
    return callable(getattr(tool, "run_evaluation", None)) and not inspect.isabstract(tool)


def _check_tool(tool: object) -> None:
    if not _is_tool(tool):
        shown = reprlib.repr(tool)
        if isinstance(tool, type):
            shown = tool.__qualname__
        raise PolicyEvalError(
            f"tools lists classes or instances that define run_evaluation(results_dir), and {shown} is not one."
        )
    if isinstance(tool, type) and _needs_arguments(tool):
        name = tool.__qualname__
        raise PolicyEvalError(f"the tool {name} takes arguments. List an instance: tools=[{name}(...)].")


def _needs_arguments(cls: type) -> bool:
    try:
        # Some classes that are written in C have no signature.
        with suppress(ValueError):
            inspect.signature(cls).bind()
    except TypeError:
        return True
    return False


def _default_name(tool: object) -> str:
    """Return the class's name, with an instance's settings.

    The settings keep `Percentile(q=50)` from being ranked against `Percentile(q=99)`.
    """
    class_name = tool_class_name(tool)
    if isinstance(tool, type):
        return class_name
    settings = []
    for key, value in getattr(tool, "__dict__", {}).items():
        if isinstance(value, str | int | float) and not key.startswith("_") and key != "better":
            settings.append(f"{key}={value!r}")
    if not settings:
        return class_name
    return f"{class_name}({', '.join(settings)})"


def _read_attribute(tool: object, name: str) -> Any:
    value = getattr(tool, name, None)
    # A property has no value until the class is instantiated.
    if inspect.isdatadescriptor(value):
        return None
    return value
