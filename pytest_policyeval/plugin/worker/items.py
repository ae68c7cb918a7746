"""How rules and gates run as pytest items, in each process that runs tests."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import pytest

from pytest_policyeval.base.errors import GateFailed, PolicyEvalError, explain
from pytest_policyeval.base.formatting import episode_list
from pytest_policyeval.plugin.collection.collector import Collection, RuleView, view_of
from pytest_policyeval.plugin.collection.flag_gates import AddedItem, VerifyItem
from pytest_policyeval.plugin.collection.marker import MarkedNode, Owner
from pytest_policyeval.plugin.collection.targets import Group, Planned, Target
from pytest_policyeval.plugin.controller.session import GATE, MISSED, REPLAY
from pytest_policyeval.plugin.options import is_dry_run, read_settings
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.schema.messages import Complete, Declare, Fail, Kept, NeedRecordingJob, Reading, Unclaimed
from pytest_policyeval.schema.plan import POLICY

from .channel import Link
from .session import RunStopped, Worker

if TYPE_CHECKING:
    from pytest_policyeval.gates.evaluation import Evaluation, Suite
    from pytest_policyeval.gates.pool import EpisodePool, Verdict
    from pytest_policyeval.results.result import Result

_REQUEST = pytest.StashKey[pytest.FixtureRequest]()
_VERDICTS: "pytest.StashKey[list[Verdict]]" = pytest.StashKey()
# Attributes for the item's report, which carries them to the controller.
_NOTES = pytest.StashKey[dict[str, Any]]()
_FAILED = pytest.StashKey[str]()
_ONLY_IN_GATES = (
    "must be an argument of a test that is not a rule, in a module or class marked pytest.mark.policyeval(task=...)."
)


class Items:
    def __init__(self, config: pytest.Config, link: Link) -> None:
        self._config = config
        self._link = link
        self._settings = read_settings(config)
        self._collection = Collection(config, self._settings, link)
        self._worker: Worker | None = None
        self._refused = False
        self._results: dict[tuple[str, str], Result] = {}

    # Collection

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        """A collection error would end an xdist run with 1, so the ledger is told instead."""
        try:
            yield
        except PolicyEvalError as error:
            self._refused = True
            self._link.send(Fail(str(error)))

    def parametrize(self, metafunc: pytest.Metafunc) -> None:
        with self._refusing():
            self._collection.parametrize(metafunc)

    def found(self, owner: Owner) -> None:
        self._collection.owners.append(owner)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, object, object]:
        with self._refusing():
            self._collection.note(items)
            self._collection.note_markers_without_tests()
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """Here, after every plugin has had its turn at deselecting."""
        with self._refusing():
            if not self._refused:
                plan, gates = self._collection.plan(session.items)
                self._link.send(Declare(plan))
                if gates:
                    self._config.hook.pytest_collectreport(report=pytest.CollectReport("", "passed", None, [*gates]))
        if self._refused:
            session.items.clear()
        elif self._collection.planned:
            shards = sum(len(each.plan.shards()) for each in self._collection.planned.values())
            self._worker = Worker(self._config, self._settings, self._link, shards, self._collection.agree)

    # Fixtures

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        __tracebackhide__ = True
        # A rule's item runs none of the user's code, unless it has other fixtures.
        if self._worker is None or fixturedef.argname == "episode":
            return (yield)
        if fixturedef.scope != "function":
            with self._worker.changes.shared_fixture():
                return (yield)
        planned = self._collection.planned
        read = [planned[target] for target in self._collection.read_by(request.node) if target in planned]
        self._worker.changes.test_starts(request.node, read)
        return (yield)

    def episode(self, request: pytest.FixtureRequest) -> Any:
        view = view_of(request.node)
        if view is None:
            raise PolicyEvalError("episode is for success rules. Mark this test with @pytest.mark.success_rule.")
        request.node.stash[_REQUEST] = request
        return view

    def evaluation(self, request: pytest.FixtureRequest) -> "Evaluation":
        from pytest_policyeval.gates.evaluation import Evaluation

        target = self._collection.target_of(request.node)
        if target is None or view_of(request.node):
            raise PolicyEvalError(f"evaluation {_ONLY_IN_GATES}")
        return Evaluation(self._pool(request, target, [target]), request.node.stash.setdefault(_VERDICTS, []))

    def suite(self, request: pytest.FixtureRequest) -> "Suite":
        from pytest_policyeval.gates.evaluation import Suite

        if (group := self._collection.suite_of(request.node)) is None:
            raise PolicyEvalError(f"suite {_ONLY_IN_GATES}")
        return Suite(self._pool(request, group, group.targets), request.node.stash.setdefault(_VERDICTS, []))

    def _pool(
        self, request: pytest.FixtureRequest, subject: Target | Group, targets: Sequence[Target]
    ) -> "EpisodePool":
        from pytest_policyeval.gates.pool import EpisodePool

        from .episode_source import WorkerEpisodeSource

        collection = self._collection
        siblings = [each for each in collection.reported if each.target.scope is subject.scope]
        request.node.stash[_REQUEST] = request
        return EpisodePool(
            collection.name_of(subject),
            [collection.planned[target].plan for target in targets],
            WorkerEpisodeSource(self._working, self._link, request, siblings, self._results),
            [each.plan for each in siblings],
            is_suite=isinstance(subject, Group),
        )

    @property
    def _working(self) -> Worker:
        assert self._worker is not None
        return self._worker

    # Running

    @pytest.hookimpl(tryfirst=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> bool | None:
        """A rule's item shows the verdict of whichever worker simulated the episode. Only a replay calls the rule."""
        __tracebackhide__ = True
        if isinstance(pyfuncitem, VerifyItem):
            self._verify(pyfuncitem)
        view = view_of(pyfuncitem)
        if view is None:
            return None
        planned, request = self._collection.planned[view.target], pyfuncitem.stash[_REQUEST]
        if view.replay:
            self._replay(pyfuncitem, view, planned, request)
            return True
        episodes = self._reported(request, planned, view.episodes) if planned.plan.early_stop else view.episodes
        rows = self._working.rows(request, planned, planned.plan.shards(episodes), POLICY)
        missed = [row for row in rows if row.number in episodes and (row.problem or view.rule in row.missed_rules)]
        if missed:
            pyfuncitem.stash[_NOTES] = {MISSED: _what_missed(missed)}
        return True

    def _verify(self, item: VerifyItem) -> None:
        from pytest_policyeval.gates.pool import FAILED

        __tracebackhide__ = True
        assert isinstance(item.subject, Target)
        verdict = self._working.verify(item.stash[_REQUEST], self._collection.planned[item.subject])
        item.stash[_VERDICTS].append(verdict)
        if verdict.status == FAILED:
            raise GateFailed(verdict.message)

    def _reported(self, request: pytest.FixtureRequest, planned: Planned, episodes: range) -> range:
        """Those of them that the gates needed. While a gate is running elsewhere, this worker helps it."""

        def kept() -> int:
            if not isinstance(answer := self._link.call(Kept(planned.plan.name)), int):
                raise RunStopped(self._link.stopped)
            return answer

        if (count := kept()) < episodes.stop:
            self._working.help_out(request, planned)
            count = kept()
        if count <= episodes.start:
            pytest.skip("no gate has needed this episode")
        return range(episodes.start, min(episodes.stop, count))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        """Other workers wait for a gate that is running, and never for one that has not begun."""
        names = self._collection.gated_by.get(item, ())
        for name in names:
            self._link.send(Reading(name, item.nodeid, running=True))
        try:
            return (yield)
        finally:
            for name in names:
                self._link.send(Reading(name, item.nodeid, running=False))

    def _replay(self, item: pytest.Function, view: RuleView, planned: Planned, request: pytest.FixtureRequest) -> None:
        from pytest_policyeval.rollout.rules import refuse_returned

        __tracebackhide__ = True
        episode = self._working.replay(request, planned, view.episodes[0])
        outcome, episode._keeps_frames = episode._outcome, True
        item.stash[_NOTES] = {
            REPLAY: f"{planned.plan.name} episode {episode.number} (seed {episode.seed}): {episode.ending} after "
            f"{episode.steps} steps, reward {episode.total_reward!r}, digest {outcome.digest}"
        }
        if outcome.problem:
            raise AssertionError(f"episode {episode.number} had a simulation problem: {outcome.problem}")
        rule = next(rule for rule in view.target.scope.rules if rule.name == view.rule)
        with outcome.evidence.running():
            refuse_returned(rule.function()(episode=episode, **{name: item.funcargs[name] for name in rule.fixtures}))
        if missed := [check for check in episode._checks if check.where]:
            names = ", ".join(f"{check.name!r}" + (f" ({check.note})" if check.note else "") for check in missed)
            # The traceback ends in the rule, at the check, so that --pdb stops among the rule's variables.
            raise AssertionError(f"episode {episode.number} missed {names}").with_traceback(missed[0].where)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, object, object]:
        __tracebackhide__ = True
        try:
            result = yield
        except (AssertionError, pytest.fail.Exception) as error:
            if self._owner_of(item):
                item.stash[_FAILED] = str(error)
            raise
        if _FAILED in item.stash:
            # Trying until it passes, as pytest-rerunfailures does, would turn any line into one that luck can reach.
            raise GateFailed(f"An earlier attempt failed, and that stands: {item.stash[_FAILED]}")
        verdicts = item.stash.get(_VERDICTS, [])
        if verdicts and all(verdict.status == "skipped" for verdict in verdicts):
            pytest.skip(verdicts[0].message)
        return result

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        owner = self._owner_of(item)
        error = call.excinfo.value if call.excinfo else None
        view = view_of(item)
        if call.when == "call":
            vars(report).update(item.stash.get(_NOTES, {}))
        if isinstance(error, RunStopped):
            report.outcome, report.longrepr = "skipped", (str(item.path), 1, "Skipped: the evaluation was stopped")
            item.session.shouldfail = "policyeval stopped the run"
        elif isinstance(error, PolicyEvalError) and (owner or call.when == "setup"):
            self._stop(item, error)
            if not (view and view.replay):
                # The summary gives the whole message, with the user's frames.
                report.outcome, report.longrepr = "failed", str(error).partition("\n")[0]
        elif view and error and call.when == "call" and not isinstance(error, AssertionError):
            # Only a replay runs the rule itself. Any other skip is that of an episode that no gate needed.
            if view.replay or not isinstance(error, pytest.skip.Exception):
                self._stop(item, explain(error, f"the rule {view.rule} broke on episode {view.episodes[0]}"))
        elif owner and not view and (call.when == "call" or not report.passed):
            if isinstance(error, GateFailed) and (crash := getattr(report.longrepr, "reprcrash", None)):
                crash.message = str(error)
            if isinstance(item, AddedItem) and isinstance(error, GateFailed):
                # An xfail mark on the module must not excuse a gate that a flag asked for.
                report.outcome, report.longrepr = "failed", str(error)
                vars(report).pop("wasxfail", None)
            chain = item.listchain()
            name = "::".join(node.name for node in chain[chain.index(owner[0].node) + 1 :])
            verdicts = item.stash.get(_VERDICTS, [])
            rates = [verdict.rate for verdict in verdicts if verdict.rate is not None]
            note = " ".join(verdict.note for verdict in verdicts if verdict.note) if report.passed else ""
            status, message = str(report.outcome), _gate_message(item, report, error)
            if report.passed and (caught := [each.message for each in verdicts if each.status == "failed"]):
                status, message = "caught", f"The test caught this, and so passed: {' '.join(caught)}"
            excused = status == "caught" or (hasattr(report, "wasxfail") and isinstance(error, AssertionError))
            setattr(report, GATE, [owner[1], name, status, message, rates, note, excused])
        if call.when == "teardown" and _VERDICTS in item.stash:
            # A plugin may run the item again.
            del item.stash[_VERDICTS]
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self) -> None:
        if self._worker is not None:
            self._worker.changes.test_ends()

    def _owner_of(self, item: pytest.Item) -> tuple[MarkedNode, str] | None:
        """The marker of a rule's or gate's item, and the name of its evaluation or suite."""
        collection = self._collection
        subject = collection.target_of(item) or collection.suite_of(item)
        if subject is None or not (subject in collection.planned or subject in collection.suites):
            return None
        return subject.scope, collection.name_of(subject)

    def _stop(self, item: pytest.Item, error: PolicyEvalError) -> None:
        self._link.send(Fail(str(error)))
        item.session.shouldfail = "policyeval stopped the run"

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        reported = () if is_dry_run(self._config) else self._collection.reported
        try:
            result = yield
        except session.Failed:
            # Stopping at a failed gate is when the recordings are wanted most.
            for planned in reported:
                self._link.send(Reading(planned.plan.name, None, running=False))
            self._record(reported)
            raise
        for planned in reported:
            if not (session.shouldfail or session.shouldstop) and self._link.call(Unclaimed(planned.plan.name)) is True:
                self._without_item(planned, self._working.help_out)
        self._record(reported)
        return result

    def _record(self, reported: Sequence[Planned]) -> None:
        # The tests are over, and the recordings and reports will unpack rows of their own.
        self._results.clear()
        if self._worker is not None:
            self._worker.forget_rows()
        for planned in reported if self._settings.get("record") else ():
            questions = (Complete(planned.plan.name), NeedRecordingJob(planned.plan.name, take=False))
            if all(self._link.call(question) is True for question in questions):
                self._without_item(planned, self._working.do_recording_jobs)

    def _without_item(self, planned: Planned, work: Callable[[pytest.FixtureRequest, Planned], None]) -> None:
        """Out of items, with work left. An unreported item gives the task and the rules their fixtures."""
        item = AddedItem.of(planned.target, "simulate", lambda _: work(item.stash[_REQUEST], planned))
        try:
            try:
                item.ihook.pytest_runtest_setup(item=item)
                item.ihook.pytest_runtest_call(item=item)
            finally:
                item.ihook.pytest_runtest_teardown(item=item, nextitem=None)
        except (pytest.skip.Exception, pytest.xfail.Exception, RunStopped):
            pass
        except (Exception, pytest.fail.Exception) as error:
            ours = (
                error if isinstance(error, PolicyEvalError) else explain(error, f"{planned.plan.name} could not finish")
            )
            self._link.send(Fail(str(ours)))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self) -> Generator[None, object, object]:
        if self._worker is not None:
            with self._refusing():
                self._worker.close()
        return (yield)


def _what_missed(rows: list[EpisodeResult]) -> str:
    if len(rows) > 1:
        return f"MISSED {episode_list([row.number for row in rows])}"
    return f"MISSED episode {rows[0].number}: {rows[0].problem or ', '.join(rows[0].missed)}"


def _gate_message(item: pytest.Item, report: pytest.TestReport, error: BaseException | None) -> str:
    if error is None:
        return " ".join(verdict.message for verdict in item.stash.get(_VERDICTS, []))
    plain = isinstance(error, GateFailed | pytest.skip.Exception)
    message = str(error) if plain else f"{type(error).__name__}: {error}".partition("\n")[0]
    return f"Expected to fail: {message}" if hasattr(report, "wasxfail") else message
