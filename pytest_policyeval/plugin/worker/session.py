"""Gets rows from the ledger, and simulates the shards that it is handed in return."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

import pytest

from pytest_policyeval.base.errors import PolicyEvalError, explain
from pytest_policyeval.plugin.collection.fixture_scopes import SteadyFixtures
from pytest_policyeval.plugin.collection.targets import Planned
from pytest_policyeval.plugin.controller.session import GUEST
from pytest_policyeval.plugin.options import Settings
from pytest_policyeval.run.ledger import pack_rows, unpack_rows
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.schema.messages import (
    Answer,
    Deliver,
    Describe,
    Fail,
    Need,
    NeedRecordingJob,
    Progress,
    Rows,
    Run,
)
from pytest_policyeval.schema.plan import POLICY, Shard
from pytest_policyeval.schema.recordings import MeasureActionEffect, RecordEpisodes, RecordingJob

from .channel import Link
from .task_changes import TaskChanges
from .timeout import Watchdog

if TYPE_CHECKING:
    from pytest_policyeval.gates.pool import Verdict
    from pytest_policyeval.plugin.ray.dispatcher import RaySlots
    from pytest_policyeval.rollout.episode import Episode
    from pytest_policyeval.rollout.runner import Runner

# The plugin that owns the worker.
ITEMS = "policyeval-items"
_PROGRESS_SECONDS = 0.1


class RunStopped(PolicyEvalError):
    """Something else has already ended the run, and reports why."""


class Worker:
    def __init__(
        self, config: pytest.Config, settings: Settings, link: Link, shards: int, agree: Callable[[str, str], str]
    ) -> None:
        """`shards` are those of the whole run."""
        self.changes = TaskChanges(agree)
        self._config = config
        self._shards = shards
        self._settings = settings
        self._link = link
        self._fixtures = SteadyFixtures()
        config.pluginmanager.register(self._fixtures)
        self._watchdog = Watchdog(config, settings.get("timeout"), lambda reason: link.send(Fail(reason)))
        self._rows: dict[Shard, list[EpisodeResult]] = {}
        # One at a time: each holds a batch of simulations and two policies.
        self._open: tuple[Planned, dict[str, Any], Runner] | None = None
        self._uses_ray = bool(settings.get("ray")) and not config.pluginmanager.has_plugin(GUEST)
        self._ray: RaySlots | None = None

    def rows(
        self, request: pytest.FixtureRequest, planned: Planned, shards: Sequence[Shard], role: str
    ) -> list[EpisodeResult]:
        """One side's rows of these shards."""
        if missing := tuple(shard for shard in shards if shard not in self._rows):
            self._pull(request, planned, missing)
        return [row for shard in shards if shard.role == role for row in self._rows[shard]]

    def confirm(self, request: pytest.FixtureRequest, planned: Planned) -> None:
        """Stop the run if a test has changed what the episodes depend on."""
        fixtures = self._fixtures.values(request, planned.target.scope)
        with self._guarded(None):
            self.changes.confirm(planned, fixtures)

    def forget_rows(self) -> None:
        self._rows.clear()

    def help_out(self, request: pytest.FixtureRequest, planned: Planned) -> None:
        """Simulate shards until none is unclaimed."""
        self._pull(request, planned, ())

    def replay(self, request: pytest.FixtureRequest, planned: Planned, number: int) -> "Episode":
        fixtures = self._fixtures.values(request, planned.target.scope)
        with self._guarded(f"the batch of episode {number} of {planned.plan.name}"), self.changes.running(planned):
            index, row = divmod(number, planned.plan.batch)
            return self._runner(planned, fixtures).rerun(Shard(planned.plan.name, POLICY, index), lambda _: None)[row]

    def verify(self, request: pytest.FixtureRequest, planned: Planned) -> "Verdict":
        """In this process, also with Ray."""
        from pytest_policyeval.verify.checks import verdict_of, verify

        from .jobs import job_for

        name, fixtures = planned.plan.name, self._fixtures.values(request, planned.target.scope)
        timed = partial(self._watchdog.watching, f"a batch of {name} for --policy-verify")
        with self._guarded(None), self.changes.running(planned):
            self._close_runner()
            job = job_for(self._config, self._settings, planned, fixtures, self._shards)
            return verdict_of(verify(job, self._heartbeat(Shard(name, POLICY, -1)), timed))

    def do_recording_jobs(self, request: pytest.FixtureRequest, planned: Planned) -> None:
        """Record episodes until none is left to record."""
        self._fixtures.values(request, planned.target.scope)
        while isinstance(
            chore := self._ask(NeedRecordingJob(planned.plan.name, take=True)), RecordEpisodes | MeasureActionEffect
        ):
            self.do_recording_job(request, planned, chore)

    def do_recording_job(self, request: pytest.FixtureRequest, planned: Planned, chore: RecordingJob) -> None:
        from pytest_policyeval.recording.recorder import do_recording_job

        name, runner = planned.plan.name, self.runner(request, planned)
        timed = partial(self._watchdog.watching, f"a replay of {name} for its recordings")
        for finding in do_recording_job(runner, chore, self._heartbeat(Shard(name, POLICY, -1)), timed):
            self._link.send(finding)

    def simulate(self, request: pytest.FixtureRequest, planned: Planned, shard: Shard) -> None:
        self.confirm(request, planned)
        runner, numbers = self.runner(request, planned), planned.plan.numbers(shard)
        batch = f"the batch of episodes {numbers[0]} to {numbers[-1]} of {planned.plan.name}"
        with self._guarded(batch), self.changes.running(planned):
            traced = partial(self._send_traces, shard, runner) if self._settings.get("traces") else None
            rows, survey = runner.run(shard, self._heartbeat(shard), traced)
            self._link.send(Deliver(shard, pack_rows(rows), survey))

    def runner(self, request: pytest.FixtureRequest, planned: Planned) -> "Runner":
        fixtures = self._fixtures.values(request, planned.target.scope)
        with self._guarded(f"loading {planned.plan.name} and its checkpoints"):
            return self._runner(planned, fixtures)

    def close(self) -> None:
        try:
            if self._ray is not None:
                self._ray.close()
        except KeyboardInterrupt:
            raise PolicyEvalError("the run was cancelled at its end.") from None
        finally:
            self._close_runner()

    def _close_runner(self) -> None:
        if self._open is not None:
            (planned, _, runner), self._open = self._open, None
            with self.changes.running(planned):
                runner.close()

    def _pull(self, request: pytest.FixtureRequest, planned: Planned, shards: tuple[Shard, ...]) -> None:
        # A fixture that skips or breaks must do so before a shard is claimed.
        self._fixtures.values(request, planned.target.scope)
        while isinstance(answer := self._ask(Need(planned.plan.name, shards)), Run):
            self.simulate(request, planned, answer.shard)
        if not isinstance(answer, Rows):
            raise RunStopped(answer.reason if isinstance(answer, Fail) else self._link.stopped)
        self._rows |= {shard: unpack_rows(packed) for shard, packed in answer.shards.items()}

    def _ask(self, request: Need | NeedRecordingJob) -> Answer:
        """With Ray, the work that the ledger hands out in return is done there, and never comes back here."""
        with self._guarded(None):
            plugins: Any = self._config.pluginmanager
            controller = plugins.get_plugin("policyeval-controller") if self._uses_ray else None
            if controller is None or controller.error is not None:
                return self._link.call(request)
            if self._ray is None:
                from pytest_policyeval.plugin.ray.dispatcher import RaySlots

                self._ray = RaySlots(self._config, self._settings, controller, plugins.get_plugin(ITEMS)._collection)
            return self._ray.ask(request)

    def _send_traces(
        self, shard: Shard, runner: "Runner", episodes: "list[Episode]", rows: list[EpisodeResult]
    ) -> None:
        from pytest_policyeval.recording.traces import traces_of

        self._link.send(traces_of(shard, episodes, rows, runner.setup.task.dt))

    @contextmanager
    def _guarded(self, timed: str | None) -> Iterator[None]:
        """Tell the ledger of any error here and now: a test could catch it, and others may be waiting."""
        try:
            if timed is None:
                yield
            else:
                # Importing torch takes seconds that are no fault of the user's task.
                import_module("pytest_policyeval.rollout.runner")
                with self._watchdog.watching(timed):
                    yield
        except (KeyboardInterrupt, RunStopped):
            raise
        except BaseException as error:
            ours = error if isinstance(error, PolicyEvalError) else explain(error, "the evaluation was stopped")
            self._link.send(Fail(str(ours)))
            raise ours from error.__cause__

    def _heartbeat(self, shard: Shard) -> Callable[[float], None]:
        due = 0.0

        def beat(fraction: float) -> None:
            nonlocal due
            if (now := time.monotonic()) >= due:
                due = now + _PROGRESS_SECONDS
                if self._link.stopped is not None:
                    raise RunStopped(self._link.stopped)
                self._link.send(Progress(shard, fraction))

        return beat

    def _runner(self, planned: Planned, fixtures: dict[str, Any]) -> "Runner":
        from pytest_policyeval.rollout.runner import Runner

        from .jobs import job_for

        if self._open is not None:
            opened, values, runner = self._open
            # Tests in another order may have torn a module's fixtures down and made new ones.
            if opened is planned and all(values[name] is value for name, value in fixtures.items()):
                return runner
            self._close_runner()
        with self.changes.running(planned):
            runner = Runner(job_for(self._config, self._settings, planned, fixtures, self._shards))
        self._open = (planned, fixtures, runner)
        self._link.send(Describe(planned.plan.name, runner.setup))
        return runner
