"""Workers on a Ray cluster, which do one piece of work at a time. A piece whose worker is lost goes to another."""

import importlib.util
import itertools
import os
import pickle
import queue
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing import Pipe
from typing import Any, NamedTuple, TypeVar

from pytest_policyeval.base.errors import PolicyEvalError, import_extra
from pytest_policyeval.schema.messages import Fail

from .actor import Ended, tail
from .driver import LOCAL, ClusterSpec, Connected, Placed, end_session

_ATTEMPTS = 3
_MOST_WORKERS = 256
_KNOCK_SECONDS = 5.0
_PATIENCE_SECONDS = 30.0
_CLOSE_SECONDS = 20.0
_POLL_SECONDS = 0.1
_LINES_SHOWN = 12
# How faulthandler begins, when it ends a process that holds the interpreter's lock past --policy-timeout.
_TIMED_OUT = "Timeout ("

_T = TypeVar("_T")


class Idle(NamedTuple):
    """From a guest: it has done what it was given. The answer is more work, or False."""


class PoolStopped(Exception):
    """The pool has failed, which it has reported, or was closed."""


@dataclass
class _Remote:
    number: int
    name: str | None = None
    ready: bool = False
    ended: Ended | None = None
    # Idle or Ended, after each piece of work.
    outcomes: "queue.SimpleQueue[Idle | Ended]" = field(default_factory=queue.SimpleQueue)


def check_address(address: str) -> None:
    """Refuse now what Ray would take minutes to."""
    if importlib.util.find_spec("ray") is None:
        try:
            import_extra("ray", "ray")
        except PolicyEvalError as error:
            raise PolicyEvalError(f"--policy-ray: {error}") from None
    if address in (LOCAL, "auto"):
        return
    host, _, port = address.rpartition(":")
    if "://" in address or not (host and port.isdecimal() and len(port) < 6 and 0 < int(port) < 2**16):
        raise PolicyEvalError(
            f"--policy-ray must be local, auto or the head node's HOST:PORT, not {address!r}. From a machine outside "
            "the cluster, first join it with ray start --address=HOST:PORT --num-cpus=0."
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), _KNOCK_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise PolicyEvalError(
            f"no Ray cluster answers at {address} ({getattr(error, 'strerror', None) or error}). Start one there "
            "with ray start --head, or give --policy-ray=local."
        ) from None


class RayPool:
    """`hear(worker, message, reply)` gets what guests say, and any failure of the pool itself as a `Fail`."""

    def __init__(self, order: ClusterSpec, hear: Callable[[str, Any, Callable[[Any], None]], None]) -> None:
        self._address, self._hear = order.address, hear
        self._sending = threading.Lock()
        self._remotes: dict[int, _Remote] = {}
        self._numbers = itertools.count()
        self._idle: queue.SimpleQueue[_Remote] = queue.SimpleQueue()
        self._capacity: int | None = None
        self._wanted = self._false_starts = 0
        self._stopped = threading.Event()
        self._started = self._last_served = time.monotonic()
        # Ray keeps sockets here, whose paths may be only about a hundred bytes long.
        self._folder = tempfile.mkdtemp(prefix="ray-", dir=os.environ.get("RAY_TMPDIR", "/tmp"))
        self._log = os.path.join(self._folder, "driver.log")
        self._line, theirs = Pipe()
        command = "from pytest_policyeval.plugin.ray.driver import main; main()"
        with open(self._log, "wb") as log, theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", command, str(theirs.fileno()), self._folder],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._reader = threading.Thread(target=self._read, args=(order,), daemon=True)
        self._reader.start()

    def grow(self, wanted: int) -> int:
        """Have up to this many workers. Returns how many there will be."""
        while self._capacity is None:
            if self._address != LOCAL and time.monotonic() - self._started > _PATIENCE_SECONDS:
                self._fail(
                    f"Ray at {self._address} did not answer within {_PATIENCE_SECONDS:g} s. Give the head node's own "
                    "port, which is 6379 by default, and run pytest on a machine that is part of the cluster."
                )
            if self._stopped.wait(_POLL_SECONDS):
                raise PoolStopped
        while self._wanted < min(wanted, self._capacity, _MOST_WORKERS):
            self._wanted += 1
            self._hire()
        return self._wanted

    def do(self, work: object, what: str) -> None:
        """Returns once a guest has done this, and all that it said of it has been heard. Any thread may call it."""
        for _ in range(_ATTEMPTS):
            remote = self._take()
            self._tell(remote.number, work)
            if isinstance(outcome := self._next(remote.outcomes), Idle):
                self._idle.put(remote)
                return
            lost = outcome
            if outcome.code == 1 and _TIMED_OUT in outcome.why:
                where = outcome.why[outcome.why.index(_TIMED_OUT) :]
                self._fail(f"{what} timed out: it took longer than --policy-timeout. It was at:\n{_indented(where)}")
                raise PoolStopped
        self._fail(
            f"{_ATTEMPTS} Ray workers in turn were lost while they ran {what}. It crashes them; if memory ran out, "
            f"lower the batch. The last one {_fate(lost)}"
        )
        raise PoolStopped

    def stop(self) -> None:
        """Release every thread that waits for the pool."""
        self._stopped.set()

    def close(self, gently: bool) -> None:
        self.stop()
        try:
            if gently:
                self._send(None)
            # Closing alone would not reach the other end while the reader waits on this one.
            with suppress(OSError), socket.socket(fileno=os.dup(self._line.fileno())) as end:
                end.shutdown(socket.SHUT_WR)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_CLOSE_SECONDS)
        finally:
            end_session(self._process.pid)
            self._process.wait()
            self._reader.join(1)
            shutil.rmtree(self._folder, ignore_errors=True)

    def _take(self) -> _Remote:
        while (remote := self._next(self._idle)).ended is not None:
            pass
        return remote

    def _next(self, waiting: queue.SimpleQueue[_T]) -> _T:
        while not self._stopped.is_set():
            with suppress(queue.Empty):
                return waiting.get(timeout=_POLL_SECONDS)
            if any(remote.name for remote in [*self._remotes.values()]):
                self._last_served = time.monotonic()
            elif time.monotonic() - self._last_served > _PATIENCE_SECONDS:
                self._fail(
                    f"the Ray cluster had no room for a worker for {_PATIENCE_SECONDS:g} s. Other jobs hold its CPUs "
                    "or GPUs, or its nodes have gone: see ray status."
                )
        raise PoolStopped

    def _hire(self) -> None:
        number = next(self._numbers)
        self._remotes[number] = _Remote(number)
        self._last_served = time.monotonic()
        self._send((number, None))

    def _tell(self, number: int, message: object) -> None:
        self._send((number, pickle.dumps(message)))

    def _send(self, request: object) -> None:
        # If the driver has gone, the reader says so.
        with self._sending, suppress(OSError):
            self._line.send(request)

    def _fail(self, reason: str) -> None:
        if not self._stopped.is_set():
            self._hear("Ray", Fail(reason), lambda _: None)
        self.stop()

    def _read(self, order: ClusterSpec) -> None:
        try:
            self._send(order)
            while True:
                number, packed = self._line.recv()
                if not self._stopped.is_set():
                    self._handle(number, pickle.loads(packed))
        except (EOFError, OSError):
            with suppress(OSError):
                self._fail(f"the connection to Ray at {self._address} was lost:\n{_indented(tail(self._log))}")
        except Exception as error:
            self._fail(f"a Ray worker's message could not be read ({error!r}). Install the same versions there.")
        finally:
            self._fail(f"the connection to Ray at {self._address} was lost.")

    def _handle(self, number: int, message: Any) -> None:
        if isinstance(message, Connected):
            self._capacity = message.capacity
            return
        if number is None:
            self._fail(message.reason)
            return
        remote = self._remotes[number]
        if isinstance(message, Placed):
            remote.name = f"the Ray worker on {message.machine}"
        elif isinstance(message, Ended):
            self._replace(remote, message)
        elif not isinstance(message, Idle):
            self._hear(str(remote.name), message, lambda answer: self._tell(number, answer))
        elif remote.ready:
            remote.outcomes.put(message)
        else:
            remote.ready, self._false_starts = True, 0
            self._idle.put(remote)

    def _replace(self, remote: _Remote, ended: Ended) -> None:
        remote.ended = ended
        del self._remotes[remote.number]
        self._false_starts += not remote.ready
        gave_up = ended.code is not None and ended.code >= 0
        if not remote.ready and (gave_up or self._false_starts >= _ATTEMPTS * self._wanted):
            self._fail(
                f"{remote.name or 'a Ray worker'} could not start. It needs the same packages as this machine, "
                f"pytest-policyeval among them. It {_fate(ended)}"
            )
            return
        self._hire()
        remote.outcomes.put(ended)


def _fate(ended: Ended) -> str:
    if ended.code is None:
        return f"was lost to Ray:\n{_indented(ended.why)}"
    how = f"exited with {ended.code}" if ended.code >= 0 else f"died of signal {-ended.code}"
    return f"{how}. Its output ended with:\n{_indented(ended.why)}" if ended.why else f"{how}."


def _indented(text: str) -> str:
    lines = text.splitlines()
    # The innermost frames of a crash come first.
    start = next((i for i, line in enumerate(lines) if line.startswith(("Fatal Python", _TIMED_OUT))), -_LINES_SHOWN)
    return "\n".join(f"  {line}" for line in lines[start:][:_LINES_SHOWN])
