"""The controller runs in the process that the user started.

It keeps the ledger, decides the exit code and has the reports written.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Generator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_policyeval.base.errors import PolicyEvalError, explain
from pytest_policyeval.base.exit_status_file import VERDICT_FILE, ExitStatus, write_exit_status
from pytest_policyeval.plugin.collection.node_arguments import replayed_ids
from pytest_policyeval.plugin.keys import (
    GATE,
    MISSED,
    NO_POLICY,
    RAY_SESSION,
    REPLAY,
    ROOT,
    STOPPED,
    UNTRUSTWORTHY,
)
from pytest_policyeval.plugin.options import (
    asks_for_evaluation,
    is_dry_run,
    read_settings,
    refuse_unknown_settings,
)
from pytest_policyeval.plugin.signals import cancellation, interrupt_on_sigterm
from pytest_policyeval.reports.write import REPORT

from .live_output import LiveOutput
from .xdist_channels import XdistChannels, is_remote

if TYPE_CHECKING:
    from pytest_policyeval.plugin.remote.consistency import ConsistencyCheck
    from pytest_policyeval.reports.folder import ResultsFolder
    from pytest_policyeval.run.connection import Reply
    from pytest_policyeval.run.coordination.coordinator import Coordinator
    from pytest_policyeval.run.coordination.ledger import Ledger
    from pytest_policyeval.schema.messages import Message

    from .conclusion import Conclusion


class Controller:
    """This plugin controls a run.

    What only an evaluation needs is made on first use, so that other pytest runs pay nothing.
    """

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        # Taken out of the environment, so that a pytest that some test starts does not answer for this one.
        self._verdict_file = os.environ.pop(VERDICT_FILE, None)
        self.asked = asks_for_evaluation(config.option) or self._verdict_file is not None
        self._channels = XdistChannels(self.handle, self.handle_remote)
        self._started = False
        self._skipped_for_no_policy = False
        self._live_output = LiveOutput(config)
        self._reports: list[pytest.TestReport] = []
        self._conclusion: Conclusion | None = None
        self._error_is_unprinted = True
        self._session: pytest.Session | None = None
        # Whether the results folder holds the run's stored baseline, and so must stay as it is.
        self._keeps_folder = False

    @cached_property
    def _coordinator(self) -> Coordinator:
        from pytest_policyeval.run.coordination.coordinator import Coordinator

        try:
            settings = read_settings(self._config, ("record", "video"))
            record, videos = settings.get("record"), settings.videos
        except PolicyEvalError:
            # `accepts` refuses the run, and needs a coordinator to tell.
            record, videos = 0, 0
        coordinator = Coordinator(record, self._refuse_overwriting, videos)
        self._config.add_cleanup(coordinator.close)
        return coordinator

    @property
    def _ledger(self) -> Ledger:
        return self._coordinator.ledger

    @cached_property
    def _folder(self) -> ResultsFolder:
        from pytest_policyeval.reports.folder import ResultsFolder

        return ResultsFolder(read_settings(self._config, ("out",)).out)

    @cached_property
    def _consistency(self) -> ConsistencyCheck:
        from pytest_policyeval.plugin.remote.consistency import ConsistencyCheck

        return ConsistencyCheck()

    @property
    def error(self) -> str | None:
        """The error that stopped the run, if any."""
        return self._ledger.error

    @property
    def involved(self) -> bool:
        """Whether this run evaluates a policy. The plugin changes nothing about other runs."""
        if self._config.pluginmanager.has_plugin(RAY_SESSION):
            return False
        if self.asked or self._reports:
            return True
        if "_coordinator" not in vars(self):
            return False
        return self.error is not None or bool(self._coordinator.plan.evaluations)

    # Messages

    def handle(self, worker: str, message: Message, reply: Reply) -> None:
        """Handle a message from a worker on this machine."""
        self._coordinator.handle(worker, message, reply)
        if self._ledger.error is not None:
            self._channels.send_error(self._ledger.error)
        self._live_output.update(self._ledger)

    def handle_remote(self, worker: str, name: str, message: Any, reply: Reply) -> None:
        """Check and handle a message from another machine. `name` names its worker in errors."""
        try:
            message = self._consistency.checked(name, message, self._ledger.plan)
        except PolicyEvalError as error:
            self._fail(str(error))
        else:
            if message is not None:
                self.handle(worker, message, reply)

    def _fail(self, reason: str) -> None:
        self._ledger.fail(reason)
        self._channels.send_error(str(self._ledger.error))

    # xdist's workers

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_setupnodes(self, specs: Any) -> None:
        if self.involved and any(spec.chdir for spec in specs):
            from pytest_policyeval.plugin.remote.xdist_paths import refuse_path_arguments

            try:
                refuse_path_arguments(self._config)
            except PolicyEvalError as error:
                self._fail(str(error))
                pytest.exit(STOPPED, UNTRUSTWORTHY)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        """Give every worker a channel, since only the workers can tell whether there is a marker."""
        if is_remote(node):
            self._configure_remote_node(node)
        # The ledger is made here, and not by the first of several threads to need it.
        self._channels.open(node, on_leave=self._ledger.leave)

    def _configure_remote_node(self, node: Any) -> None:
        from pytest_policyeval.plugin.remote.xdist_paths import enter_copy

        node.workerinput[ROOT] = str(self._config.rootpath)
        # This is made now, before several threads can need it at once.
        _ = self._consistency
        if self.involved and node.gateway.spec.chdir:
            enter_copy(self._config, node.gateway)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        if error is not None and self.involved:
            self._ledger.leave(node.gateway.id)
            reason = f"worker {node.gateway.id} was lost: {str(error).strip().splitlines()[-1]}"
            if self._live_output.has_printed_verdict:
                self._coordinator.stop_recording(reason)
            else:
                self._fail(reason)
            # xdist would start another worker, which could only find that the run is over.
            pytest.exit(STOPPED, UNTRUSTWORTHY)

    # Starting

    def accepts(self, refusal: str | None) -> bool:
        """Check the flags. If they are refused, no session starts."""
        try:
            self._check_stored_baseline()
            if refusal is not None:
                raise PolicyEvalError(refusal)
            refuse_unknown_settings(self._config)
            read_settings(self._config).check()
        except PolicyEvalError as error:
            self._fail(str(error))
        if self.involved and self._ledger.error is None and not replayed_ids(self._config):
            self._start()
        return not self.involved or self._ledger.error is None

    def _check_stored_baseline(self) -> None:
        """Protect one that a flag or a setting names. A marker's is known only once the tests are collected."""
        report = read_settings(self._config, ("compare",)).path("compare")
        if report is None:
            return
        if report.name == REPORT:
            self._refuse_overwriting(report)
        elif (report / REPORT).is_file():
            # Its folder was named in its place. That is refused later, and must not cost the stored run.
            self._refuse_overwriting(report / REPORT)

    def _refuse_overwriting(self, report: Path) -> None:
        from pytest_policyeval.run.planning import WouldOverwrite, refuse_overwriting

        try:
            refuse_overwriting(report, self._folder.path, "--policy-out")
        except WouldOverwrite:
            self._keeps_folder = True
            self._folder.restore()
            raise

    def _start(self) -> None:
        if self._started or self._keeps_folder or is_dry_run(self._config):
            return
        from pytest_policyeval.schema.origin import Origin

        from .short_output import FewerLetters
        from .start_checks import check_files, check_junit_path, check_ray

        self._started = True
        self._config.pluginmanager.register(FewerLetters(self._config, lambda: self._coordinator.plan))
        interrupt_on_sigterm(self._config)
        try:
            self._folder.prepare()
            settings = read_settings(self._config)
            check_files(settings)
            self._coordinator.origin = Origin.of(self._config.rootpath, settings.tags)
            if settings.get("ray"):
                check_ray(self._config, settings.get("ray"))
            check_junit_path(self._config, self._folder.path)
        except PolicyEvalError as error:
            self._fail(str(error))

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self) -> None:
        if not self.involved or is_dry_run(self._config) or not self._coordinator.plan.evaluations:
            return
        self._start()
        self._live_output.start_progress_bar()
        if self._session is not None:
            workers = self._channels.count or 1
            self._live_output.start_early_verdict(self._session, self._coordinator, self._reports, workers)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._session = session
        # A selection or a bisection runs while pytest still collects.
        if self._started and self.error is None and read_settings(self._config).choosing:
            self._live_output.start_progress_bar()

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self) -> None:
        self.pytest_collection_finish()

    # Watching

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed and (self.involved or self._mentions_marker(report)):
            self._fail(f"{report.nodeid or 'the tests'} could not be collected, as shown above.")

    def _mentions_marker(self, report: pytest.CollectReport) -> bool:
        """Say whether a module that failed to import has the marker in its text."""
        try:
            return b"mark.policyeval" in (self._config.rootpath / report.fspath).read_bytes()
        except OSError:
            return False

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if any(hasattr(report, name) for name in (GATE, MISSED, REPLAY)):
            self._reports.append(report)
        elif report.skipped and NO_POLICY in str(report.longrepr):
            self._skipped_for_no_policy = True

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(
        self, report: pytest.TestReport
    ) -> tuple[str, str, tuple[str, dict[str, bool]]] | None:
        if hasattr(report, MISSED) and report.passed:
            return "missed", "m", ("MISSED", {"yellow": True})
        return None

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        reason = cancellation(excinfo.value)
        if self.involved and reason is not None:
            self._fail(reason)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        """Let a run that is cancelled while xdist's workers record end with the exit code that its tests gave."""
        try:
            return (yield)
        except (KeyboardInterrupt, pytest.exit.Exception) as error:
            reason = cancellation(error)
            if reason is None or not self._live_output.has_printed_verdict:
                raise
            self._coordinator.stop_recording(reason)
            return True

    # Finishing

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, object, object]:
        """Conclude the run, once xdist has stopped its workers and pytest has written its JUnit file."""
        result = yield
        if self.involved:
            from .finish import conclude

            self._conclusion = conclude(session, self._coordinator, self._reports, self.asked, self._folder)
            session.exitstatus = self._conclusion.code
        return result

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> Generator[None, object, object]:
        """Show the result after pytest's own sections, so that it stays on the screen."""
        if self._conclusion is not None and self._conclusion.run is not None:
            from .short_output import shorten_failures

            shorten_failures(terminalreporter, self._conclusion.run, self._reports)
        result = yield
        if self._conclusion is not None:
            self._conclusion.show(terminalreporter)
            self._error_is_unprinted = False
        elif self._skipped_for_no_policy:
            terminalreporter.write_line(f"policyeval: tests were skipped, with {NO_POLICY}", yellow=True)
        return result

    def crashed(self, error: Exception) -> None:
        """Note that pytest itself raised, as it does if its output or its JUnit file meets a full disk.

        Otherwise Python would exit with 1, which means that a gate failed.
        """
        doing = "pytest could not finish"
        if isinstance(error, OSError):
            self._ledger.fail(f"{doing}: {error}.")
        else:
            self._ledger.fail(str(explain(error, doing)))
        self._conclusion = None
        self._error_is_unprinted = True

    def exit_code(self, code: int) -> int:
        """Return the process's exit code, given pytest's, and release the results folder."""
        if not self.involved:
            return code
        error = self._ledger.error
        if self._conclusion is not None:
            error = self._conclusion.error
            # Something, such as --max-warnings, may have failed the run since.
            code = self._conclusion.code or int(code != pytest.ExitCode.OK)
        elif error is not None or not is_dry_run(self._config):
            code = UNTRUSTWORTHY
        if error is not None and self._error_is_unprinted:
            _print_last(f"policyeval: ERROR: {error}")
        has_reports = self._writes_reports()
        try:
            self._write_verdict(code, has_reports)
        except (OSError, PolicyEvalError):
            code = UNTRUSTWORTHY
        if code == UNTRUSTWORTHY and has_reports:
            with suppress(PolicyEvalError):
                self._folder.retire()
        if self._started:
            self._folder.release()
        return code

    def _writes_reports(self) -> bool:
        if is_dry_run(self._config) or self._keeps_folder:
            return False
        # A run that only replays episodes leaves the results folder alone.
        return self._started or not replayed_ids(self._config)

    def _write_verdict(self, code: int, has_reports: bool) -> None:
        """Tell the process that started this one how the run ended, if it asked."""
        if self._verdict_file is None:
            return
        results = None
        if has_reports:
            results = str(self._folder.path)
        write_exit_status(Path(self._verdict_file), ExitStatus(int(code), results))


def _print_last(text: str) -> None:
    """Flush stdout, and print to stderr.

    Output that cannot be written is dropped, or Python would retry as it ends and exit with 120.
    """
    for stream, last in ((sys.stdout, ""), (sys.stderr, f"{text}\n")):
        try:
            print(last, end="", file=stream, flush=True)
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
