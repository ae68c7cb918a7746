"""`--policy-ray`: threads that take batches from the ledger, as workers of their own, and have Ray run them."""

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields
from functools import cached_property, partial
from typing import Any, Protocol

import pytest

from pytest_policyeval.base.errors import PolicyEvalError, explain
from pytest_policyeval.plugin.collection.collector import Collection
from pytest_policyeval.plugin.options import Settings
from pytest_policyeval.run.connection import Connection, Reply, local_connection
from pytest_policyeval.schema.messages import Answer, Declare, Fail, Message, Need, NeedAgain, NeedRecordingJob, Run
from pytest_policyeval.schema.plan import EvaluationPlan
from pytest_policyeval.schema.recordings import RecordingJob

from .job_spec import cluster_spec
from .pool import PoolStopped, RayPool

_POLL_SECONDS = 0.1


class RunController(Protocol):
    """The controller, as the dispatcher needs it."""

    @property
    def error(self) -> str | None: ...

    def handle(self, worker: str, message: Message, reply: Reply) -> None: ...

    def handle_remote(self, worker: str, name: str, message: Any, reply: Reply) -> None: ...


class RayDispatcher:
    """Each thread finishes its batch even after `ask()` has returned, and then serves the latest request."""

    def __init__(
        self, config: pytest.Config, settings: Settings, controller: RunController, collection: Collection
    ) -> None:
        self._config = config
        self._settings = settings
        self._controller = controller
        self._collection = collection
        self._plans = {each.plan.name: each.plan for each in collection.reported}
        self._changed = threading.Condition()
        self._request: Need | NeedRecordingJob | None = None
        self._answer: Answer | None = None
        self._thread_count = 0
        self._busy_threads = 0
        self._closed = False

    @cached_property
    def _pool(self) -> RayPool:
        """The workers. They start at the first request, which a run that is skipped never makes."""
        pool = RayPool(cluster_spec(self._config, self._settings, self._collection.planned.values()), self._on_message)
        self._config.add_cleanup(partial(self._shut_down, gently=False))
        return pool

    def ask(self, request: Need | NeedRecordingJob) -> Answer:
        """Return the ledger's last answer, once the work that it handed out on the way is done or under way."""
        if self._controller.error is None:
            self._start_threads(request)
        with self._changed:
            self._request, self._answer = request, None
            self._changed.notify_all()
        self._wait(lambda: self._answer is not None)
        if (error := self._controller.error) is not None:
            return Fail(error)
        return self._answer or False

    def _start_threads(self, request: Need | NeedRecordingJob) -> None:
        wanted = self._plans[request.evaluation].batch_count
        if isinstance(request, Need):
            wanted = max(wanted, len(request.batches))
        with suppress(PoolStopped):
            for number in range(self._thread_count, self._pool.grow(wanted)):
                connection = local_connection(self._controller.handle, f"ray{number}")
                threading.Thread(target=self._serve, args=(connection,), daemon=True).start()
                self._thread_count += 1

    def settle(self) -> None:
        """Wait for the work that is under way."""
        self._wait(lambda: not self._busy_threads)

    def close(self) -> None:
        try:
            self.settle()
        finally:
            self._shut_down(gently=self._controller.error is None and not self._busy_threads)

    def _shut_down(self, gently: bool) -> None:
        with self._changed:
            closed, self._closed = self._closed, True
            self._changed.notify_all()
        if not closed and "_pool" in vars(self):
            self._pool.close(gently)

    def _wait(self, done: Callable[[], bool]) -> None:
        with self._changed:
            while not done() and self._controller.error is None:
                self._changed.wait(_POLL_SECONDS)

    def _serve(self, connection: Connection) -> None:
        unfinished: Need | NeedRecordingJob | None = None
        try:
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self._closed or self._request is not None)
                    if self._closed or (request := self._request) is None:
                        return
                    self._busy_threads += 1
                answer = connection.call(NeedAgain() if request is unfinished else request)
                unfinished = request if isinstance(answer, Run) else None
                worked = self._work(answer)
                with self._changed:
                    self._busy_threads -= 1
                    if not worked and self._request is request:
                        self._request, self._answer = None, answer
                    self._changed.notify_all()
        except PoolStopped:
            pass
        except Exception as error:
            connection.send(Fail(str(explain(error, "the work could not be given to Ray"))))

    def _work(self, answer: Answer) -> bool:
        """Have Ray do what the answer hands out. Returns whether there was anything."""
        if isinstance(answer, Run):
            self._pool.do(answer, f"the batch of {answer.batch.label}")
        elif isinstance(answer, RecordingJob):
            self._pool.do(answer, "a replay for the recordings")
        return isinstance(answer, Run | RecordingJob)

    def _on_message(self, worker: str, message: Any, reply: Callable[[Answer], None]) -> None:
        try:
            if isinstance(message, Declare):
                self._check_same_plans(worker, {plan.name: plan for plan in message.plan.evaluations})
            else:
                self._controller.handle_remote(worker, worker, message, reply)
        except PolicyEvalError as error:
            self._controller.handle(worker, Fail(str(error)), reply)
        if self._controller.error is not None:
            self._pool.stop()

    def _check_same_plans(self, worker: str, theirs: dict[str, EvaluationPlan]) -> None:
        for name, plan in self._plans.items():
            if name not in theirs:
                raise PolicyEvalError(f"{worker} collected no evaluation named {name}. Leave out --lf and --sw.")
            for key in (field.name for field in fields(plan) if field.compare):
                ours, other = getattr(plan, key), getattr(theirs[name], key)
                if other != ours:
                    raise PolicyEvalError(
                        f"{worker} disagrees on the {key} of {name}: it has {other}, and this machine has {ours}. A "
                        "checkpoint changed while the run started, or a policy is built with unseeded random weights."
                    )
