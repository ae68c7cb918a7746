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
    """This plugin prints the verdict once only recordings are left.

    Args:
        session: The controller's session.
        coordinator: The run's coordinator.
        reports: The reports of the gates, as they arrive.
        workers: How many processes run tests.
        before_printing: What clears the progress bar.
    """

    def __init__(
        self,
        session: pytest.Session,
        coordinator: Coordinator,
        reports: Sequence[pytest.TestReport],
        workers: int,
        before_printing: Callable[[], None],
    ) -> None:
        self._session = session
        self._coordinator = coordinator
        self._reports = reports
        self._workers = workers
        self._before_printing = before_printing
        self._finished_tests = 0
        # With xdist, the workers' messages arrive in other threads.
        self._lock = threading.Lock()
        self.is_printed = False

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logfinish(self) -> None:
        self._finished_tests += 1
        self.print_if_known()

    def _has_every_report(self) -> bool:
        """Say whether every worker is done with its tests, and pytest has seen all that they reported."""
        by_worker = self._coordinator.finished_tests
        return len(by_worker) >= self._workers and sum(by_worker) == self._finished_tests

    def print_if_known(self) -> None:
        session = self._session
        with self._lock:
            if self.is_printed or not (self._coordinator.has_begun_recording and self._has_every_report()):
                return
            if self._coordinator.ledger.error is not None:
                return
            stopped_at_failure = bool(session.testsfailed and (session.shouldfail or session.shouldstop))
            try:
                refuse_undecided_gates(self._coordinator.plan, reported_gates(self._reports), stopped_at_failure)
            except PolicyEvalError:
                return
            self.is_printed = True
        terminal = session.config.pluginmanager.get_plugin("terminalreporter")
        if terminal is not None:
            self._before_printing()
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
