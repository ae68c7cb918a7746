"""A worker's connection to the coordinator, and the form in which results travel over it."""

import pickle
import queue
from collections.abc import Callable, Iterable
from dataclasses import fields

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.schema.messages import Agree, Answer, Fail, Message

Reply = Callable[[Answer], None]


class RunStopped(PolicyEvalError):
    """Something else has already ended the run, and reports why."""


class Connection:
    """Sends messages with `send`, which is a function call in one process and a channel between two."""

    def __init__(self, send: Callable[[Message], None]) -> None:
        self.send = send
        #: Why the run is over, once this worker has heard that it is.
        self.stopped: str | None = None
        self._answers: queue.SimpleQueue[Answer] = queue.SimpleQueue()

    def call(self, message: Message) -> Answer:
        """Send a question, and wait for its answer."""
        if self.stopped is not None:
            return Fail(self.stopped)
        self.send(message)
        return self._answers.get()

    def receive(self, answer: Answer) -> None:
        """Take an answer. A failure also comes unasked, so that a worker in the middle of a batch stops."""
        if isinstance(answer, Fail):
            self.stopped = answer.reason
        self._answers.put(answer)

    def agree(self, key: str, proposal: str) -> str:
        """Return the first value that any worker proposed for `key`."""
        answer = self.call(Agree(key, proposal))
        if isinstance(answer, Fail):
            raise PolicyEvalError(answer.reason)
        return str(answer)


def local_connection(handle: Callable[[str, Message, Reply], None], worker: str) -> Connection:
    """Connect a worker to a coordinator in the same process."""
    connection = Connection(lambda message: handle(worker, message, connection.receive))
    return connection


def pack_rows(rows: Iterable[EpisodeResult]) -> bytes:
    """Pack a batch's results into one value, at a fraction of their size as objects."""
    names = [field.name for field in fields(EpisodeResult)]
    checks_at = names.index("checks")
    # Most episodes have equal checks, and pickle stores one object once.
    known_checks: dict[object, object] = {}
    packed = []
    for row in rows:
        values = [getattr(row, name) for name in names]
        values[checks_at] = known_checks.setdefault(tuple(row.checks.items()), row.checks)
        packed.append(tuple(values))
    return pickle.dumps(packed)


def unpack_rows(packed: bytes) -> list[EpisodeResult]:
    return [EpisodeResult(*values) for values in pickle.loads(packed)]
