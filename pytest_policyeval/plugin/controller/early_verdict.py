"""The verdict that is printed before episodes are recorded."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import pytest

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.base.formatting import counted, printable

from .finish import refuse_undecided_gates, reported_gates

if TYPE_CHECKING:
    from pytest_policyeval.run.coordination.coordinator import Coordinator

_MOST_GATES_NAMED = 3


class EarlyVerdict:
    """Prints the verdict once only recordings are left. From then on, stopping the run costs only those."""

    def __init__(self, session: pytest.Session, coordinator: Coordinator, reports: Sequence[pytest.TestReport]) -> None:
        self._session = session
        self._coordinator = coordinator
        self._reports = reports
        # With xdist, the workers' messages arrive in other threads.
        self._lock = threading.Lock()
        self.is_printed = False

    def print_if_known(self, finished_tests: int, before: Callable[[], None]) -> None:
        """`before` is called first, if there is something to print."""
        session = self._session
        stopped_at_failure = bool(session.testsfailed and session.shouldfail)
        with self._lock:
            if self.is_printed or not (stopped_at_failure or finished_tests >= session.testscollected):
                return
            if not self._coordinator.has_every_result():
                return
            try:
                refuse_undecided_gates(self._coordinator.plan, reported_gates(self._reports), stopped_at_failure)
            except PolicyEvalError:
                return
            self.is_printed = True
        terminal = session.config.pluginmanager.get_plugin("terminalreporter")
        if terminal is not None:
            before()
            if terminal.config.get_terminal_writer().width_of_current_line:
                terminal.line("")
            text = f"policyeval: {self._verdict()}. Recording now; Ctrl-C skips that."
            terminal.line(printable(text), red=bool(session.testsfailed), bold=True)
            terminal.flush()

    def _verdict(self) -> str:
        records = [gate.record for gate in reported_gates(self._reports)]
        if not self._session.testsfailed:
            passed = sum(record.status == "passed" for record in records)
            return f"{counted(passed, 'gate')} passed" if passed else "no gate was decided"
        failed = list(dict.fromkeys(record.name for record in records if record.status == "failed"))
        if not failed or len(failed) > _MOST_GATES_NAMED:
            return f"{counted(self._session.testsfailed, 'test')} FAILED"
        return f"FAILED {', '.join(failed)}"

    def exit_code(self) -> pytest.ExitCode:
        return pytest.ExitCode.TESTS_FAILED if self._session.testsfailed else pytest.ExitCode.OK
