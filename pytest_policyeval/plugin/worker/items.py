"""The hooks through which rules and gates run as pytest items, in each process that runs tests."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import pytest

from pytest_policyeval.base.errors import GateFailed, PolicyEvalError, explain
from pytest_policyeval.plugin.collection.collector import Collection
from pytest_policyeval.plugin.collection.fixture_scopes import SharedFixtures
from pytest_policyeval.plugin.collection.flag_gates import AddedItem, VerifyItem
from pytest_policyeval.plugin.collection.rules import Owner
from pytest_policyeval.plugin.collection.targets import Group, Planned, Target
from pytest_policyeval.plugin.collection.views import RuleView, view_of
from pytest_policyeval.plugin.keys import STOPPED
from pytest_policyeval.plugin.options import is_dry_run, read_settings
from pytest_policyeval.plugin.signals import cancellation, interrupt_on_sigterm
from pytest_policyeval.run.connection import Connection, RunStopped
from pytest_policyeval.run.execution.timeout import Timeout
from pytest_policyeval.run.execution.worker import Dispatcher, Worker
from pytest_policyeval.run.gate_record import are_all_skipped
from pytest_policyeval.schema.messages import (
    Chose,
    Declare,
    DeclareChoice,
    Fail,
    OnlyRecording,
    Reading,
    RecordingDone,
    TestsDone,
)

from . import rule_items
from .context import ItemContext, SessionState
from .gate_items import VERDICTS, fail_if_it_returns_false, report_gate
from .rule_classes import RuleClasses, refuse_set_up_instance
from .task_changes import TaskChanges

if TYPE_CHECKING:
    from pytest_policyeval.gates.evaluation import Evaluation, Suite
    from pytest_policyeval.gates.pool import EpisodePool
    from pytest_policyeval.run.execution.episode_source import KnownResults

_REQUEST = pytest.StashKey[pytest.FixtureRequest]()
_FIRST_FAILURE = pytest.StashKey[str]()
_ONLY_IN_GATES = (
    "must be an argument of a test that is not a rule, in a module or class marked pytest.mark.policyeval(task=...)."
)


class Items:
    """A plugin, registered once a marker is seen."""

    def __init__(
        self, config: pytest.Config, connection: Connection, make_dispatcher: Callable[[Collection], Dispatcher | None]
    ) -> None:
        self._config = config
        self._connection = connection
        self._make_dispatcher = make_dispatcher
        self._settings = read_settings(config)
        self.collection = Collection(config, self._settings, connection.agree)
        # Both are made after collection, if anything is to be evaluated.
        self._worker: Worker | None = None
        self._session: SessionState | None = None
        self._refused = False
        self._finished_tests = 0
        # The test that is running.
        self._item: pytest.Item | None = None
        self._results: KnownResults = {}

    @property
    def worker(self) -> Worker:
        assert self._worker is not None
        return self._worker

    def _context(self, request: pytest.FixtureRequest, planned: Planned) -> ItemContext:
        assert self._session is not None
        return ItemContext(self._session, request, planned)

    # Collection

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        """Tell the coordinator of an error. As a collection error, it would end an xdist run with exit code 1."""
        try:
            yield
        except PolicyEvalError as error:
            self._refused = True
            self._connection.send(Fail(str(error)))

    def parametrize(self, metafunc: pytest.Metafunc) -> None:
        with self._refusing():
            self.collection.parametrize(metafunc)

    def found(self, owner: Owner) -> list[pytest.Item]:
        with self._refusing():
            return self.collection.found(owner)
        return []

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, object, object]:
        with self._refusing():
            self.collection.note(items)
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """Plan the run, now that every plugin has had its turn at deselecting."""
        with self._refusing():
            if not self._refused:
                plan, gates = self.collection.plan(session.items, self._choose(session.items))
                self._connection.send(Declare(plan))
                if gates:
                    self._config.hook.pytest_collectreport(report=pytest.CollectReport("", "passed", None, [*gates]))
        if self._refused:
            session.items.clear()
        elif self.collection.planned:
            self._start_worker(sum(each.plan.batch_count for each in self.collection.planned.values()))

    def _choose(self, items: Sequence[pytest.Item]) -> list[AddedItem]:
        """Run any selection or bisection, so that the run is planned with what it chose. Returns its gates."""
        asked = self._settings.choosing
        if asked is None:
            return []
        if asked.kind not in self._settings.flags and self.collection.all_name_their_policy(items):
            # As any setting does, this one gives way to the marker.
            return []
        from .choice import Choice

        choice = Choice(asked, self._settings, self._connection.agree)
        self.collection.use(choice.settings)
        choice.plan(self.collection.selected_targets(items))
        if is_dry_run(self._config):
            return []
        self._connection.send(DeclareChoice(tuple(each.plan for each in choice.planned)))
        self._start_worker(batch_count=len(choice.planned[0].candidates))
        self.run_without_item(choice.planned[0], partial(choice.run, self.worker))
        self.worker.close()
        if choice.chosen is None:
            # Any other cause has been reported, and the first stands.
            raise PolicyEvalError(
                "no checkpoint could be chosen, because the evaluation or a fixture of it is skipped."
            )
        self._connection.send(Chose(choice.chosen.record))
        self.collection.use(choice.settings)
        return choice.gates()

    def _start_worker(self, batch_count: int) -> None:
        if self._session is None:
            fixtures = SharedFixtures()
            self._config.pluginmanager.register(fixtures)
            changes = TaskChanges(self._connection.agree)
            classes = RuleClasses(self.collection.common_fixtures, fixtures)
            self._session = SessionState(self._config, self._settings, fixtures, classes, changes, batch_count)
        self._session = replace(self._session, batch_count=batch_count)
        self._worker = Worker(
            self._connection,
            self._timeout(),
            traces=bool(self._settings.get("traces")),
            dispatcher=self._make_dispatcher(self.collection),
        )

    def _timeout(self) -> Timeout:
        """Return the time-out. pytest is not capturing output now, so this can still reach the terminal."""

        def report(reason: str) -> None:
            self._connection.send(Fail(reason))

        seconds = self._settings.get("timeout")
        if seconds is None or self._config.getoption("usepdb"):
            return Timeout(None, report)
        interrupt = None
        if interrupt_on_sigterm(self._config) and hasattr(signal, "pthread_kill"):
            interrupt = signal.SIGTERM
        stderr = os.dup(2)
        self._config.add_cleanup(lambda: os.close(stderr))
        return Timeout(seconds, report, interrupt=interrupt, exit_to=stderr)

    # Fixtures

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        __tracebackhide__ = True
        # A rule's item runs none of the user's code, unless it has other fixtures.
        if self._session is None or fixturedef.argname == "episode":
            return (yield)
        if fixturedef.scope != "function":
            varied = self.collection.varied_by(self._item, request) if self._item else []
            with self._session.changes.shared_fixture(request, varied):
                return (yield)
        self._session.changes.test_starts(request.node, self.collection.planned_for(request.node))
        return (yield)

    def episode(self, request: pytest.FixtureRequest) -> RuleView:
        view = view_of(request.node)
        if view is None:
            raise PolicyEvalError("episode is for success rules. Mark this test with @pytest.mark.success_rule.")
        request.node.stash[_REQUEST] = request
        return view

    def evaluation(self, request: pytest.FixtureRequest) -> Evaluation:
        from pytest_policyeval.gates.evaluation import Evaluation

        target = self.collection.target_of(request.node)
        if target is None or view_of(request.node):
            raise PolicyEvalError(f"evaluation {_ONLY_IN_GATES}")
        return Evaluation(self._pool(request, target, [target]), request.node.stash.setdefault(VERDICTS, []))

    def suite(self, request: pytest.FixtureRequest) -> Suite:
        from pytest_policyeval.gates.evaluation import Suite

        group = self.collection.suite_of(request.node)
        if group is None:
            raise PolicyEvalError(f"suite {_ONLY_IN_GATES}")
        return Suite(self._pool(request, group, group.targets), request.node.stash.setdefault(VERDICTS, []))

    def _pool(self, request: pytest.FixtureRequest, subject: Target | Group, targets: Sequence[Target]) -> EpisodePool:
        from pytest_policyeval.gates.pool import EpisodePool
        from pytest_policyeval.run.execution.episode_source import WorkerEpisodeSource

        collection = self.collection
        siblings = [each for each in collection.reported if each.target.marked is subject.marked]
        request.node.stash[_REQUEST] = request
        contexts = [self._context(request, planned) for planned in siblings]
        return EpisodePool(
            collection.name_of(subject),
            [collection.planned[target].plan for target in targets],
            WorkerEpisodeSource(self.worker, contexts, self._results),
            [each.plan for each in siblings],
            is_suite=isinstance(subject, Group),
        )

    # Running an item

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        """Tell the coordinator when a gate runs. Workers wait for one that is running, never for one yet to begin."""
        names = self.collection.gated_by.get(item, ())
        for name in names:
            self._connection.send(Reading(name, item.nodeid, running=True))
        self._item = item
        try:
            return (yield)
        finally:
            self._item = None
            for name in names:
                self._connection.send(Reading(name, item.nodeid, running=False))

    @pytest.hookimpl(tryfirst=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> bool | None:
        __tracebackhide__ = True
        if isinstance(pyfuncitem, VerifyItem):
            self._verify(pyfuncitem)
        self._check_class_setup(pyfuncitem)
        view = view_of(pyfuncitem)
        if view is None:
            if self.collection.subject_of(pyfuncitem):
                fail_if_it_returns_false(pyfuncitem)
            return None
        context = self._context(pyfuncitem.stash[_REQUEST], self.collection.planned[view.target])
        if view.replay:
            rule_items.replay(pyfuncitem, view, self.worker, context)
        else:
            rule_items.show_verdicts(pyfuncitem, view, self.worker, context)
        return True

    def _check_class_setup(self, item: pytest.Function) -> None:
        """Refuse a test in a rule's class whose setup the episodes did not have, or cannot have."""
        __tracebackhide__ = True
        if self._session is None or _REQUEST not in item.stash:
            return
        for planned in self.collection.planned_for(item):
            refuse_set_up_instance(item, planned.target.marked)
            if self._session.rule_classes.is_first_in_its_class(item, planned):
                self.worker.confirm(self._context(item.stash[_REQUEST], planned))

    def _verify(self, item: VerifyItem) -> None:
        __tracebackhide__ = True
        assert isinstance(item.subject, Target)
        verdict = self.worker.verify(self._context(item.stash[_REQUEST], self.collection.planned[item.subject]))
        item.stash[VERDICTS].append(verdict)
        if verdict.status == "failed":
            raise GateFailed(verdict.message)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, object, object]:
        __tracebackhide__ = True
        try:
            result = yield
        except (AssertionError, pytest.fail.Exception) as error:
            if self.collection.subject_of(item):
                item.stash[_FIRST_FAILURE] = str(error)
            raise
        if _FIRST_FAILURE in item.stash:
            # Trying until it passes, as pytest-rerunfailures does, would turn any limit into one that luck can reach.
            raise GateFailed(f"An earlier attempt failed, and that stands: {item.stash[_FIRST_FAILURE]}")
        verdicts = item.stash.get(VERDICTS, [])
        if are_all_skipped(verdicts):
            pytest.skip(verdicts[0].message)
        return result

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self) -> None:
        if self._session is not None:
            self._session.changes.test_ends()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if call.when == "call":
            vars(report).update(item.stash.get(rule_items.NOTES, {}))
        self._amend_report(item, report, call.excinfo and call.excinfo.value)
        if call.when == "teardown" and VERDICTS in item.stash:
            # A plugin may run the item again.
            del item.stash[VERDICTS]
        return report

    def _amend_report(self, item: pytest.Item, report: pytest.TestReport, error: BaseException | None) -> None:
        subject = self.collection.subject_of(item)
        view = view_of(item)
        if isinstance(error, RunStopped):
            report.outcome = "skipped"
            report.longrepr = (str(item.path), 1, "Skipped: the evaluation was stopped")
            item.session.shouldfail = STOPPED
        elif isinstance(error, PolicyEvalError) and (subject or report.when == "setup"):
            self._stop(item, error)
            if not (view and view.replay):
                # The summary gives the whole message, with the user's frames.
                report.outcome = "failed"
                report.longrepr = str(error).partition("\n")[0]
        elif view is not None:
            if error is not None and report.when == "call" and _breaks_the_rule(error, view):
                self._stop(item, explain(error, f"the rule {view.rule} broke on episode {view.episodes[0]}"))
        elif subject and (report.when == "call" or not report.passed):
            report_gate(item, report, error, subject.marked, self.collection.name_of(subject))

    def _stop(self, item: pytest.Item, error: PolicyEvalError) -> None:
        self._connection.send(Fail(str(error)))
        item.session.shouldfail = STOPPED

    # After the items

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        reported = self.collection.reported
        if is_dry_run(self._config) or self._worker is None:
            return (yield)
        try:
            try:
                result = yield
            finally:
                self._connection.send(TestsDone())
        except session.Failed:
            for planned in reported:
                self._connection.send(Reading(planned.plan.name, None, running=False))
            raise
        for planned in reported:
            if not (session.shouldfail or session.shouldstop) and self.worker.has_unclaimed(planned.plan):
                self.run_without_item(planned, self.worker.run_unclaimed)
        if not (session.shouldfail or session.shouldstop):
            self._help_other_workers(reported)
        return result

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_runtestloop")
    def pytest_runtestloop_and_record(self, session: pytest.Session) -> Generator[None, object, object]:
        """Record last of all, when pytest has finished its line of progress."""
        if is_dry_run(self._config) or self._worker is None:
            return (yield)
        try:
            result = yield
        except session.Failed:
            # Stopping at a failed gate is when the recordings are wanted most.
            self._record(session)
            raise
        self._record(session)
        return result

    def _help_other_workers(self, reported: Sequence[Planned]) -> None:
        """Simulate for the searches and sweeps of their tests, until those are over."""
        helped = {planned.plan.name: planned for planned in reported if planned.plan.conditions}
        while helped and (name := self.worker.wait_for_work(helped)):
            if not self.run_without_item(helped[name], self.worker.run_unclaimed):
                del helped[name]

    def pytest_runtest_logfinish(self) -> None:
        self._finished_tests += 1

    def _record(self, session: pytest.Session) -> None:
        # The tests are over, and the recordings and reports will unpack rows of their own.
        self._results.clear()
        self.worker.forget_rows()
        has_no_verdict = (session.shouldfail or session.shouldstop) and not session.testsfailed
        if not has_no_verdict:
            self._connection.send(OnlyRecording(self._finished_tests))
        try:
            for planned in self.collection.reported:
                if self._settings.get("record") and self.worker.has_recording_jobs(planned.plan):
                    self.run_without_item(planned, self.worker.record_all)
        except KeyboardInterrupt as error:
            # Letting this through would replace the exit code that the tests gave.
            self._connection.send(Fail(cancellation(error) or "the run was cancelled."))
        finally:
            self._connection.send(RecordingDone())

    def run_without_item(self, planned: Planned, work: Callable[[ItemContext], None]) -> bool:
        """Do work that no item is left for, and say whether it could be done.

        An unreported item gives the task and the rules their fixtures.
        """
        item = AddedItem.with_request(planned.target, "simulate", lambda request: work(self._context(request, planned)))
        try:
            try:
                item.ihook.pytest_runtest_setup(item=item)
                item.ihook.pytest_runtest_call(item=item)
            finally:
                item.ihook.pytest_runtest_teardown(item=item, nextitem=None)
        except (pytest.skip.Exception, pytest.xfail.Exception, RunStopped):
            pass
        except PolicyEvalError as error:
            self._connection.send(Fail(str(error)))
        except (Exception, pytest.fail.Exception) as error:
            self._connection.send(Fail(str(explain(error, f"{planned.plan.name} could not finish"))))
        else:
            return True
        return False

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self) -> Generator[None, object, object]:
        if self._worker is not None:
            with self._refusing():
                self._worker.close()
        return (yield)


def _breaks_the_rule(error: BaseException, view: RuleView) -> bool:
    if isinstance(error, AssertionError):
        return False
    # Only a replay runs the rule itself. Any other skip is that of an episode that no gate needed.
    return view.replay or not isinstance(error, pytest.skip.Exception)
