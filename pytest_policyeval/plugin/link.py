"""A worker's line to the ledger: a function call in a serial run, an execnet channel under xdist."""

import pickle
import queue
from collections.abc import Callable
from typing import Any

import pytest

from ..records.messages import Answer, Fail, Message
from .controller import CHANNEL, Controller


class Link:
    def __init__(self, send: Callable[[Message], None]) -> None:
        self.send = send
        #: Why the run is over, once this worker has heard that it is.
        self.stopped: str | None = None
        self._answers: queue.SimpleQueue[Answer] = queue.SimpleQueue()

    def call(self, message: Message) -> Answer:
        if self.stopped is None:
            self.send(message)
            return self._answers.get()
        return Fail(self.stopped)

    def receive(self, answer: Answer) -> None:
        """A failure also comes unasked, so that a worker in the middle of a shard stops."""
        if isinstance(answer, Fail):
            self.stopped = answer.reason
        self._answers.put(answer)


def connect(config: pytest.Config, controller: Controller | None) -> Link:
    if controller is not None:
        local = Link(lambda message: controller.handle("main", message, local.receive))
        return local
    channel: Any = config.workerinput[CHANNEL]  # type: ignore[attr-defined]
    remote = Link(lambda message: None if remote.stopped else channel.send(pickle.dumps(message)))
    channel.setcallback(
        lambda packed: remote.receive(pickle.loads(packed)),
        endmarker=pickle.dumps(Fail("the pytest process that started this worker is gone.")),
    )
    return remote
