"""Gets rows from the ledger, and simulates the shards that it is handed in return."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

import pytest

from ..evaluation.ledger import pack_rows, unpack_rows
from ..records.errors import PolicyEvalError, explain
from ..records.messages import Deliver, Describe, Fail, Need, NeedChore, Progress, Rows, Run
from ..records.plan import POLICY, Shard
from ..records.recordings import Control, Retake
from ..records.rows import Row
from .fixtures import SteadyFixtures
from .link import Link
from .options import Settings
from .planning import Planned
from .watchdog import Watchdog

if TYPE_CHECKING:
    from ..evaluation.runner import Runner
    from ..rollout.episode import Episode

_PROGRESS_SECONDS = 0.1


class RunStopped(PolicyEvalError):
    """Something else has already ended the run, and reports why."""


class Worker:
    def __init__(self, config: pytest.Config, settings: Settings, link: Link) -> None:
        self._config = config
        self._settings = settings
        self._link = link
        self._fixtures = SteadyFixtures()
        config.pluginmanager.register(self._fixtures)
        self._watchdog = Watchdog(config, settings.get("timeout"), lambda reason: link.send(Fail(reason)))
        self._rows: dict[Shard, list[Row]] = {}
        # One at a time: each holds a batch of simulations and two policies.
        self._open: tuple[Planned, dict[str, Any], Runner] | None = None

    def rows(self, request: pytest.FixtureRequest, planned: Planned, shards: Sequence[Shard], role: str) -> list[Row]:
        """One side's rows of these shards."""
        if missing := tuple(shard for shard in shards if shard not in self._rows):
            self._pull(request, planned, missing)
        return [row for shard in shards if shard.role == role for row in self._rows[shard]]

    def help_out(self, request: pytest.FixtureRequest, planned: Planned) -> None:
        """Simulate shards until none is unclaimed."""
        self._pull(request, planned, ())

    def replay(self, request: pytest.FixtureRequest, planned: Planned, number: int) -> "Episode":
        fixtures = self._fixtures.values(request, planned.target.scope)
        with self._guarded(f"the batch of episode {number} of {planned.plan.name}"):
            index, row = divmod(number, planned.plan.batch)
            return self._runner(planned, fixtures).rerun(Shard(planned.plan.name, POLICY, index), lambda _: None)[row]

    def do_chores(self, request: pytest.FixtureRequest, planned: Planned) -> None:
        """Record episodes until none is left to record."""
        from ..recording.chores import do_chore

        name, fixtures = planned.plan.name, self._fixtures.values(request, planned.target.scope)
        while isinstance(chore := self._link.call(NeedChore(name, take=True)), Retake | Control):
            with self._guarded(f"loading {name} and its checkpoints"):
                runner = self._runner(planned, fixtures)
            timed = partial(self._watchdog.watching, f"a replay of {name} for its recordings")
            for finding in do_chore(runner, chore, self._heartbeat(Shard(name, POLICY, -1)), timed):
                self._link.send(finding)

    def close(self) -> None:
        if self._open is not None:
            (_, _, runner), self._open = self._open, None
            runner.close()

    def _pull(self, request: pytest.FixtureRequest, planned: Planned, shards: tuple[Shard, ...]) -> None:
        fixtures = self._fixtures.values(request, planned.target.scope)
        name = planned.plan.name
        while True:
            with self._guarded(None):
                answer = self._link.call(Need(name, shards))
            if isinstance(answer, Rows):
                self._rows |= {shard: unpack_rows(packed) for shard, packed in answer.shards.items()}
                return
            if not isinstance(answer, Run):
                raise RunStopped(self._link.stopped)
            shard, numbers = answer.shard, planned.plan.numbers(answer.shard)
            with self._guarded(f"loading {name} and its checkpoints"):
                runner = self._runner(planned, fixtures)
            with self._guarded(f"the batch of episodes {numbers[0]} to {numbers[-1]} of {name}"):
                traced = partial(self._send_traces, shard, runner) if self._settings.get("traces") else None
                rows, survey = runner.run(shard, self._heartbeat(shard), traced)
                self._link.send(Deliver(shard, pack_rows(rows), survey))

    def _send_traces(self, shard: Shard, runner: "Runner", episodes: "list[Episode]", rows: list[Row]) -> None:
        from ..recording.traces import traces_of

        self._link.send(traces_of(shard, episodes, rows, runner.setup.task.dt))

    @contextmanager
    def _guarded(self, timed: str | None) -> Iterator[None]:
        """Tell the ledger of any error here and now: a test could catch it, and others may be waiting."""
        try:
            if timed is None:
                yield
            else:
                # Importing torch takes seconds that are no fault of the user's task.
                import_module("..evaluation.runner", __package__)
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
        from ..evaluation.runner import Runner
        from .jobs import job_for

        if self._open is not None:
            opened, values, runner = self._open
            # Tests in another order may have torn a module's fixtures down and made new ones.
            if opened is planned and all(values[name] is value for name, value in fixtures.items()):
                return runner
            self.close()
        runner = Runner(job_for(self._config, self._settings, planned, fixtures))
        self._open = (planned, fixtures, runner)
        self._link.send(Describe(planned.plan.name, runner.setup))
        return runner
