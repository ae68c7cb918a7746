"""What a gate's item reports."""

from __future__ import annotations

import functools
import inspect
from typing import TYPE_CHECKING

import pytest

from pytest_policyeval.base.errors import GateFailed
from pytest_policyeval.plugin.collection.flag_gates import AddedItem
from pytest_policyeval.plugin.collection.marker import MarkedNode
from pytest_policyeval.plugin.keys import GATE, MESSAGE_ONLY
from pytest_policyeval.run.gate_record import GateRecord

if TYPE_CHECKING:
    from pytest_policyeval.gates.pool import Verdict

# Those of the `require_*` methods that the item has called.
VERDICTS: pytest.StashKey[list[Verdict]] = pytest.StashKey()


def report_gate(
    item: pytest.Item, report: pytest.TestReport, error: BaseException | None, marked: MarkedNode, owner: str
) -> None:
    """Put the gate's record on its report. `owner` names its evaluation or suite."""
    if isinstance(error, GateFailed):
        _show_only_its_message(item, report, error)
    chain = item.listchain()
    name = "::".join(node.name for node in chain[chain.index(marked.node) + 1 :])
    verdicts = item.stash.get(VERDICTS, [])
    if error is None and report.passed:
        record = GateRecord.of_return(owner, name, verdicts)
    elif error is None:
        message = " ".join(verdict.message for verdict in verdicts)
        record = GateRecord.of_error(owner, name, report.outcome, message, verdicts)
    else:
        record = GateRecord.of_error(owner, name, report.outcome, _message_of(error), verdicts)
        if hasattr(report, "wasxfail"):
            message = f"Expected to fail: {record.message}"
            record = record._replace(message=message, excused=isinstance(error, AssertionError))
    # xdist can send a list, but no named tuple.
    setattr(report, GATE, list(record))


def _show_only_its_message(item: pytest.Item, report: pytest.TestReport, error: GateFailed) -> None:
    setattr(report, MESSAGE_ONLY, True)
    if crash := getattr(report.longrepr, "reprcrash", None):
        crash.message = str(error)
    if isinstance(item, AddedItem):
        # An xfail mark on the module must not excuse a gate that a flag asked for.
        report.outcome = "failed"
        report.longrepr = str(error)
        vars(report).pop("wasxfail", None)


def _message_of(error: BaseException) -> str:
    if isinstance(error, GateFailed | pytest.skip.Exception):
        return str(error)
    return f"{type(error).__name__}: {error}".partition("\n")[0]


def fail_if_it_returns_false(item: pytest.Function) -> None:
    """Make a gate fail if it returns its condition instead of asserting it. pytest alone would pass it."""
    import numpy as np

    gate = item.obj
    if inspect.iscoroutinefunction(gate):
        return

    @functools.wraps(gate)
    def checked(*arguments: object, **fixtures: object) -> object:
        __tracebackhide__ = True
        value = gate(*arguments, **fixtures)
        if isinstance(value, bool | np.bool_) and not value:
            raise GateFailed(f"{item.name} returned False. Write assert in place of return.")
        return value

    item.obj = checked
