"""The pool gives work to the workers of a Ray cluster, and to another worker if one is lost."""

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
from functools import partial
from multiprocessing import Pipe
from typing import Any, NamedTuple, TypeVar

from pytest_policyeval.base.errors import PolicyEvalError, import_extra
from pytest_policyeval.schema.messages import Fail

from . import driver
from .actor import WorkerExit
from .driver import ClusterSpec, Connected, FromWorker, Placed, Shutdown, StartWorker, ToWorker
from .local_cluster import LOCAL
from .processes import end_session, read_log_tail

_ATTEMPTS = 3
_MAX_WORKERS = 256
_CONNECT_SECONDS = 5.0
_CLUSTER_WAIT_SECONDS = 30.0
_CLOSE_SECONDS = 20.0
_POLL_SECONDS = 0.1
_LINES_SHOWN = 12
# faulthandler's output starts with this when it ends a process that held the interpreter's lock
# past --policy-timeout.
_TIMEOUT_HEADER = "Timeout ("
_CRASH_HEADER = "Fatal Python"

_T = TypeVar("_T")

# A handler takes the worker's name, its message, and a function that sends the worker an answer.
MessageHandler = Callable[[str, Any, Callable[[Any], None]], None]


class Idle(NamedTuple):
    """A worker sends this when it is ready for work. The answer is more work, or False."""


class PoolStopped(Exception):
    """The pool was closed, or has failed and already reported why."""


@dataclass
class _WorkerState:
    """This is what the pool knows about one worker."""

    number: int
    # None until Ray has placed the worker on a machine.
    name: str | None = None
    # Whether it has collected the tests and asked for its first work.
    started: bool = False
    exited: bool = False
    # One outcome arrives for each piece of work.
    outcomes: "queue.SimpleQueue[Idle | WorkerExit]" = field(default_factory=queue.SimpleQueue)


def check_address(address: str) -> None:
    """Refuse a value of `--policy-ray` that cannot work. Ray would take minutes to give up."""
    if importlib.util.find_spec("ray") is None:
        try:
            import_extra("ray", "ray")
        except PolicyEvalError as error:
            raise PolicyEvalError(f"--policy-ray: {error}") from None
    if address in (LOCAL, "auto"):
        return

    host, _, port = address.rpartition(":")
    if "://" in address or not host or not _is_port(port):
        raise PolicyEvalError(
            f"--policy-ray must be local, auto or the head node's HOST:PORT, not {address!r}. "
            "From a machine outside the cluster, first join it with "
            "ray start --address=HOST:PORT --num-cpus=0."
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise PolicyEvalError(
            f"no Ray cluster answers at {address} ({cause}). Start one there with "
            "ray start --head, or give --policy-ray=local."
        ) from None


def _is_port(text: str) -> bool:
    return text.isdecimal() and len(text) <= 5 and 0 < int(text) < 2**16


class _DriverProcess:
    """This class starts the driver as a child process, and holds the connection to it."""

    def __init__(self) -> None:
        # Ray keeps sockets here, and a socket's path may be only about a hundred bytes long.
        self._folder = tempfile.mkdtemp(prefix="ray-", dir=os.environ.get("RAY_TMPDIR", "/tmp"))
        self._log = os.path.join(self._folder, "driver.log")
        self._send_lock = threading.Lock()
        self._connection, child_end = Pipe()
        code = f"from {driver.__name__} import main; main()"
        with open(self._log, "wb") as log, child_end:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", code, str(child_end.fileno()), self._folder],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[child_end.fileno()],
                start_new_session=True,
            )

    def send(self, request: ClusterSpec | StartWorker | ToWorker | Shutdown) -> None:
        # If the driver has gone, `receive` reports that.
        with self._send_lock, suppress(OSError):
            self._connection.send(request)

    def receive(self) -> Connected | FromWorker | Fail:
        message: Connected | FromWorker | Fail = self._connection.recv()
        return message

    def output(self) -> str:
        return read_log_tail(self._log)

    def ask_to_exit(self, gently: bool) -> None:
        if gently:
            self.send(Shutdown())
        # Closing the connection would not reach the driver while a thread still waits to receive.
        with suppress(OSError), socket.socket(fileno=os.dup(self._connection.fileno())) as our_end:
            our_end.shutdown(socket.SHUT_WR)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_CLOSE_SECONDS)

    def kill(self) -> None:
        end_session(self._process.pid)
        self._process.wait()

    def remove_folder(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


class RayPool:
    """A pool holds workers on a Ray cluster, each of which does one piece of work at a time.

    Args:
        spec: The cluster to use, and what to run on it.
        on_message: Called with each message from a worker. A failure of the pool itself arrives
            as a `Fail` from the worker "Ray".
    """

    def __init__(self, spec: ClusterSpec, on_message: MessageHandler) -> None:
        self._address = spec.address
        self._on_message = on_message
        self._workers: dict[int, _WorkerState] = {}
        self._numbers = itertools.count()
        self._idle: queue.SimpleQueue[_WorkerState] = queue.SimpleQueue()
        # None until the driver has joined the cluster.
        self._capacity: int | None = None
        self._size = 0
        # How many workers in a row were lost before they had started.
        self._failed_starts = 0
        self._stopped = threading.Event()
        self._created_at = time.monotonic()
        # When the pool last asked for a worker, or had one that was placed.
        self._waiting_since = self._created_at
        self._driver = _DriverProcess()
        self._reader = threading.Thread(target=self._read_messages, args=(spec,), daemon=True)
        self._reader.start()

    def grow(self, wanted: int) -> int:
        """Start workers until there are `wanted`, or as many as fit. Return how many there are."""
        limit = min(wanted, self._wait_for_capacity(), _MAX_WORKERS)
        while self._size < limit:
            self._size += 1
            self._start_worker()
        return self._size

    def do(self, work: object, what: str) -> None:
        """Have a worker do some work, and wait until all its messages about it have been handled.

        Any thread may call this.

        Args:
            work: The message to send to the worker.
            what: A description of the work, for error messages.

        Raises:
            PoolStopped: The work timed out or lost too many workers, or the pool has stopped.
        """
        for _ in range(_ATTEMPTS):
            worker = self._take_idle_worker()
            self._send_to_worker(worker.number, work)
            outcome = self._wait_for(worker.outcomes)
            if isinstance(outcome, Idle):
                self._idle.put(worker)
                return
            last_exit = outcome
            if last_exit.code == 1 and _TIMEOUT_HEADER in last_exit.output:
                stack = _excerpt(last_exit.output[last_exit.output.index(_TIMEOUT_HEADER) :])
                self._fail(f"{what} timed out: it took longer than --policy-timeout. It was at:\n{stack}")
                raise PoolStopped
        self._fail(
            f"{_ATTEMPTS} Ray workers in turn were lost while they ran {what}. It crashes them; "
            f"if memory ran out, lower the batch. The last one {_describe_exit(last_exit)}"
        )
        raise PoolStopped

    def stop(self) -> None:
        """Make every thread that waits for the pool raise `PoolStopped`."""
        self._stopped.set()

    def close(self, gently: bool) -> None:
        """End the workers and the driver.

        Args:
            gently: Whether the workers may first tear down their fixtures.
        """
        self.stop()
        try:
            self._driver.ask_to_exit(gently)
        finally:
            self._driver.kill()
            self._reader.join(1)
            self._driver.remove_folder()

    def _wait_for_capacity(self) -> int:
        while self._capacity is None:
            waited = time.monotonic() - self._created_at
            if self._address != LOCAL and waited > _CLUSTER_WAIT_SECONDS:
                self._fail(
                    f"Ray at {self._address} did not answer within {_CLUSTER_WAIT_SECONDS:g} s. "
                    "Give the head node's own port, which is 6379 by default, and run pytest on a "
                    "machine that is part of the cluster."
                )
            if self._stopped.wait(_POLL_SECONDS):
                raise PoolStopped
        return self._capacity

    def _take_idle_worker(self) -> _WorkerState:
        while True:
            worker = self._wait_for(self._idle)
            if not worker.exited:
                return worker

    def _wait_for(self, items: queue.SimpleQueue[_T]) -> _T:
        while not self._stopped.is_set():
            with suppress(queue.Empty):
                return items.get(timeout=_POLL_SECONDS)
            self._check_cluster_has_room()
        raise PoolStopped

    def _check_cluster_has_room(self) -> None:
        # The reader thread adds and removes workers, so this walks a copy.
        if any(worker.name for worker in list(self._workers.values())):
            self._waiting_since = time.monotonic()
        elif time.monotonic() - self._waiting_since > _CLUSTER_WAIT_SECONDS:
            self._fail(
                f"the Ray cluster had no room for a worker for {_CLUSTER_WAIT_SECONDS:g} s. Other "
                "jobs hold its CPUs or GPUs, or its nodes have gone: see ray status."
            )

    def _start_worker(self) -> None:
        number = next(self._numbers)
        self._workers[number] = _WorkerState(number)
        self._waiting_since = time.monotonic()
        self._driver.send(StartWorker(number))

    def _send_to_worker(self, number: int, message: object) -> None:
        self._driver.send(ToWorker(number, pickle.dumps(message)))

    def _fail(self, reason: str) -> None:
        """Stop the pool. Only the first reason is reported."""
        if not self._stopped.is_set():
            self._on_message("Ray", Fail(reason), lambda answer: None)
        self.stop()

    def _read_messages(self, spec: ClusterSpec) -> None:
        lost = f"the connection to Ray at {self._address} was lost"
        try:
            self._driver.send(spec)
            while True:
                message = self._driver.receive()
                if not self._stopped.is_set():
                    self._handle_driver_message(message)
        except (EOFError, OSError):
            with suppress(OSError):
                self._fail(f"{lost}:\n{_excerpt(self._driver.output())}")
        except Exception as error:
            self._fail(f"a Ray worker's message could not be read ({error!r}). Install the same versions there.")
        finally:
            self._fail(f"{lost}.")

    def _handle_driver_message(self, message: Connected | FromWorker | Fail) -> None:
        if isinstance(message, Connected):
            self._capacity = message.max_workers
        elif isinstance(message, Fail):
            self._fail(message.reason)
        else:
            self._handle_worker_message(self._workers[message.number], pickle.loads(message.pickled))

    def _handle_worker_message(self, worker: _WorkerState, message: Any) -> None:
        if isinstance(message, Placed):
            worker.name = f"the Ray worker on {message.hostname}"
        elif isinstance(message, WorkerExit):
            self._replace_worker(worker, message)
        elif isinstance(message, Idle) and worker.started:
            worker.outcomes.put(message)
        elif isinstance(message, Idle):
            worker.started = True
            self._failed_starts = 0
            self._idle.put(worker)
        else:
            self._on_message(str(worker.name), message, partial(self._send_to_worker, worker.number))

    def _replace_worker(self, worker: _WorkerState, worker_exit: WorkerExit) -> None:
        worker.exited = True
        del self._workers[worker.number]
        if not worker.started:
            self._failed_starts += 1
            # A worker that was killed may have been unlucky. One that exited would do so again.
            exited_by_itself = worker_exit.code is not None and worker_exit.code >= 0
            if exited_by_itself or self._failed_starts >= _ATTEMPTS * self._size:
                self._fail(
                    f"{worker.name or 'a Ray worker'} could not start. It needs the same packages as "
                    f"this machine, pytest-policyeval among them. It {_describe_exit(worker_exit)}"
                )
                return
        self._start_worker()
        worker.outcomes.put(worker_exit)


def _describe_exit(worker_exit: WorkerExit) -> str:
    """Return the rest of a sentence whose subject is the worker."""
    if worker_exit.code is None:
        return f"was lost to Ray:\n{_excerpt(worker_exit.output)}"
    if worker_exit.code >= 0:
        description = f"exited with {worker_exit.code}."
    else:
        description = f"died of signal {-worker_exit.code}."
    if worker_exit.output:
        description += f" Its output ended with:\n{_excerpt(worker_exit.output)}"
    return description


def _excerpt(output: str) -> str:
    """Return the most useful lines of a process's output, indented."""
    lines = output.splitlines()
    shown = lines[-_LINES_SHOWN:]
    for index, line in enumerate(lines):
        # faulthandler prints the innermost frames first.
        if line.startswith((_CRASH_HEADER, _TIMEOUT_HEADER)):
            shown = lines[index : index + _LINES_SHOWN]
            break
    return "\n".join(f"  {line}" for line in shown)
