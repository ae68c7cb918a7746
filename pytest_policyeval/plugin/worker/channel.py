"""A worker's line to the ledger: a function call in a serial run, an execnet channel under xdist."""

import pickle
import queue
from collections.abc import Callable
from typing import Any, cast

import pytest

from pytest_policyeval.plugin.controller.session import CHANNEL, GATE, GUEST, ROOT, Controller
from pytest_policyeval.schema.messages import Answer, Fail, Message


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


def local_link(controller: Controller, worker: str) -> Link:
    link = Link(lambda message: controller.handle(worker, message, link.receive))
    return link


def connect(config: pytest.Config, controller: Controller | None) -> Link:
    guest: Any = config.pluginmanager.get_plugin(GUEST)
    if guest is not None:
        return cast(Link, guest.link)
    if controller is not None:
        return local_link(controller, "main")
    given: Any = config.workerinput  # type: ignore[attr-defined]
    channel = given[CHANNEL]

    def send(message: Message) -> None:
        for each in [message] if afar is None else afar.translated(message):
            if not remote.stopped:
                channel.send(pickle.dumps(each))

    afar = None
    if ROOT in given:
        from pytest_policyeval.plugin.remote.xdist_worker import RemotePathMapper

        afar = RemotePathMapper(config.rootpath, given[ROOT], given["testrunuid"], GATE)
        config.pluginmanager.register(afar)
    remote = Link(send)
    channel.setcallback(
        lambda packed: remote.receive(pickle.loads(packed)),
        endmarker=pickle.dumps(Fail("the pytest process that started this worker is gone.")),
    )
    return remote
