"""The Ray actor keeps a copy of the project, runs one worker process in it, and relays its messages.

The worker is a separate process so that it starts clean, and so that the actor can still report
why when it crashes or hangs.
"""

import os
import pickle
import queue
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing import Pipe
from typing import NamedTuple

from .processes import read_log_tail
from .project_files import FileChunk, FileManifest, write_chunk

_RECEIVE_SECONDS = 5.0
_TEARDOWN_SECONDS = 5.0
_TERMINATE_SECONDS = 1.0


class WorkerCommand(NamedTuple):
    """A command says how to start a worker process: `python -m MODULE DESCRIPTOR COPY`.

    Attributes:
        module: The module to run.
        session_spec: A pickled `SessionSpec`. The process's first message is this and the set of
            placeholder files.
        variables: Environment variables to add to the node's own.
    """

    module: str
    session_spec: bytes
    variables: Mapping[str, str]


class Fetch(NamedTuple):
    """A worker sends this to have a placeholder file filled. The answer is True."""

    path: str


class WorkerExit(NamedTuple):
    """This message says that a worker process is gone.

    Attributes:
        code: The exit code, or minus the signal's number. None if the actor or its node was lost.
        output: The end of what the process printed, or Ray's error.
    """

    code: int | None
    output: str


class WorkerActor:
    """Ray runs one of these for each worker. The driver calls its methods.

    Args:
        manifest: The files to create. They are empty until `store` fills them.
    """

    def __init__(self, manifest: FileManifest) -> None:
        self._folder = os.path.realpath(tempfile.mkdtemp(prefix="policyeval-"))
        self._copy = os.path.join(self._folder, "copy")
        self._log = os.path.join(self._folder, "output")
        self._placeholders = manifest.placeholders()
        self._outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._process: subprocess.Popen[bytes] | None = None
        manifest.create_empty_copy(self._copy)

    def hostname(self) -> str:
        """Return the name of the machine on which Ray placed this actor."""
        return os.uname().nodename

    def store(self, chunk: FileChunk) -> None:
        """Write file contents into the copy of the project."""
        write_chunk(chunk, self._copy)

    def start(self, command: WorkerCommand) -> None:
        """Start the worker process."""
        self._connection, child_end = Pipe()
        with open(self._log, "wb") as log, child_end:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", command.module, str(child_end.fileno()), self._copy],
                env={**os.environ, **command.variables},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[child_end.fileno()],
                start_new_session=True,
            )
        threading.Thread(target=self._read_messages, args=(self._process,), daemon=True).start()
        threading.Thread(target=_kill_group_on_exit, args=(self._process,), daemon=True).start()
        self.send(pickle.dumps((command.session_spec, self._placeholders)))

    def send(self, pickled: bytes) -> None:
        """Pass a pickled message to the worker process."""
        # If the process has gone, `receive` reports that.
        with suppress(OSError):
            self._connection.send_bytes(pickled)

    def receive(self) -> list[bytes]:
        """Return the worker's new pickled messages, waiting a few seconds for the first."""
        messages = []
        with suppress(queue.Empty):
            messages.append(self._outbox.get(timeout=_RECEIVE_SECONDS))
            while True:
                messages.append(self._outbox.get_nowait())
        return messages

    def stop(self, gently: bool) -> None:
        """End the worker process, and delete the copy of the project.

        Args:
            gently: Whether the worker may first tear down its fixtures and close its simulations.
        """
        if self._process is not None:
            if gently:
                # False tells the worker that there is no more work.
                self.send(pickle.dumps(False))
                seconds = _TEARDOWN_SECONDS
            else:
                self._process.terminate()
                seconds = _TERMINATE_SECONDS
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(seconds)
            self._process.kill()
            _kill_group_on_exit(self._process)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _read_messages(self, process: "subprocess.Popen[bytes]") -> None:
        with suppress(EOFError, OSError):
            while True:
                self._outbox.put(self._connection.recv_bytes())
        code = process.wait()
        output = ""
        with suppress(OSError):
            # Without the copy's prefix, paths read as they do on the user's machine.
            output = read_log_tail(self._log).replace(self._copy, "")
        self._outbox.put(pickle.dumps(WorkerExit(code, output)))


def _kill_group_on_exit(process: "subprocess.Popen[bytes]") -> None:
    """Wait for a process, then kill its children, which would keep its connection open."""
    process.wait()
    with suppress(OSError):
        os.killpg(process.pid, signal.SIGKILL)
