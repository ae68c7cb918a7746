"""`--policy-ray`: threads that take shards from the ledger, as workers of their own, and have Ray run them."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import pytest

from pytest_policyeval.base.errors import PolicyEvalError, explain
from pytest_policyeval.plugin.collection.collector import Collection
from pytest_policyeval.plugin.controller.session import Controller
from pytest_policyeval.plugin.options import Settings
from pytest_policyeval.plugin.worker.channel import Link, local_link
from pytest_policyeval.schema.messages import Answer, Declare, Fail, Need, NeedRecordingJob, Rows, Run
from pytest_policyeval.schema.plan import EvaluationPlan
from pytest_policyeval.schema.recordings import MeasureActionEffect, RecordEpisodes

from .job_spec import order_for
from .pool import PoolStopped, RayPool

_POLL_SECONDS = 0.1


class RaySlots:
    """A slot goes on with its shard when the caller has what it asked for, and then takes up the newest request."""

    def __init__(
        self, config: pytest.Config, settings: Settings, controller: Controller, collection: Collection
    ) -> None:
        self._controller = controller
        self._plans = {each.plan.name: each.plan for each in collection.reported}
        self._changed = threading.Condition()
        self._request: Need | NeedRecordingJob | None = None
        self._answer: Answer | None = None
        self._slots = self._busy = 0
        self._closed = False
        order = order_for(config, settings, collection.planned.values())
        self._pool = RayPool(order, self._hear)
        config.add_cleanup(partial(self._shut, gently=False))

    def ask(self, request: Need | NeedRecordingJob) -> Answer:
        """The ledger's last answer to this, once the work that it handed out on the way is done or under way."""
        with suppress(PoolStopped):
            for number in range(self._slots, self._pool.grow(len(self._plans[request.evaluation].shards()))):
                link = local_link(self._controller, f"ray{number}")
                threading.Thread(target=self._serve, args=(link,), daemon=True).start()
                self._slots += 1
        with self._changed:
            self._request, self._answer = request, None
            self._changed.notify_all()
        self._wait(lambda: self._answer is not None)
        return Fail(error) if (error := self._controller.error) is not None else self._answer or False

    def settle(self) -> None:
        """Wait for the work that is under way."""
        self._wait(lambda: not self._busy)

    def close(self) -> None:
        try:
            self.settle()
        finally:
            self._shut(gently=self._controller.error is None and not self._busy)

    def _shut(self, gently: bool) -> None:
        with self._changed:
            closed, self._closed = self._closed, True
            self._changed.notify_all()
        if not closed:
            self._pool.close(gently)

    def _wait(self, done: Callable[[], bool]) -> None:
        with self._changed:
            while not done() and self._controller.error is None:
                self._changed.wait(_POLL_SECONDS)

    def _serve(self, link: Link) -> None:
        try:
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self._closed or self._request is not None)
                    if self._closed or (request := self._request) is None:
                        return
                    self._busy += 1
                answer = link.call(request)
                worked = self._work(answer)
                with self._changed:
                    self._busy -= 1
                    if not worked and self._request is request:
                        self._request, self._answer = None, answer
                    self._changed.notify_all()
        except PoolStopped:
            pass
        except Exception as error:
            link.send(Fail(str(explain(error, "the work could not be given to Ray"))))

    def _work(self, answer: Answer) -> bool:
        if isinstance(answer, Run):
            name = answer.shard.evaluation
            numbers = self._plans[name].numbers(answer.shard)
            self._pool.do(answer, f"the batch of episodes {numbers[0]} to {numbers[-1]} of {name}")
        elif isinstance(answer, RecordEpisodes | MeasureActionEffect):
            self._pool.do(answer, "a replay for the recordings")
        return not isinstance(answer, Rows | Fail | bool)

    def _hear(self, worker: str, message: Any, reply: Callable[[Answer], None]) -> None:
        try:
            if isinstance(message, Declare):
                self._compare(worker, {plan.name: plan for plan in message.plan.evaluations})
            else:
                self._controller.handle_remote(worker, worker, message, reply)
        except PolicyEvalError as error:
            self._controller.handle(worker, Fail(str(error)), reply)
        if self._controller.error is not None:
            self._pool.stop()

    def _compare(self, worker: str, theirs: dict[str, EvaluationPlan]) -> None:
        for name, plan in self._plans.items():
            if name not in theirs:
                raise PolicyEvalError(f"{worker} collected no evaluation named {name}. Leave out --lf and --sw.")
            for key, ours in vars(plan).items():
                if plan.__dataclass_fields__[key].compare and (other := getattr(theirs[name], key)) != ours:
                    raise PolicyEvalError(
                        f"{worker} disagrees on the {key} of {name}: it has {other}, and this machine has {ours}. A "
                        "checkpoint changed while the run started, or a policy is built with unseeded random weights."
                    )
