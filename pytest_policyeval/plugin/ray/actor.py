"""A Ray actor that keeps a copy of the project, runs one guest process in it, and carries that guest's messages.

The guest is a process of its own so that it starts clean, and so that its crash or hang leaves something to say why.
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

from .project_files import FileChunk, FileManifest, unpack

_LISTEN_SECONDS = 5.0
_LEAVE_SECONDS = 5.0
_TAIL_BYTES = 4000


class Guest(NamedTuple):
    """What to run on each worker: `python -m MODULE DESCRIPTOR COPY`. It is first sent `briefing` and the stand-ins."""

    module: str
    briefing: bytes
    variables: Mapping[str, str]


class Fetch(NamedTuple):
    """From a guest: fill this stand-in. The answer is True."""

    path: str


class Ended(NamedTuple):
    """A guest is gone. It has no exit code where its actor or its machine went with it."""

    code: int | None
    why: str


class WorkerActor:
    def __init__(self, shipment: FileManifest) -> None:
        self._folder = os.path.realpath(tempfile.mkdtemp(prefix="policyeval-"))
        self._copy = os.path.join(self._folder, "copy")
        self._stand_ins = shipment.files.keys() - shipment.at_once
        self._said: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._process: subprocess.Popen[bytes] | None = None
        shipment.lay_out(self._copy)

    def machine(self) -> str:
        return os.uname().nodename

    def store(self, parcel: FileChunk) -> None:
        unpack(parcel, self._copy)

    def start(self, guest: Guest) -> None:
        self._line, theirs = Pipe()
        with open(os.path.join(self._folder, "output"), "wb") as output, theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", guest.module, str(theirs.fileno()), self._copy],
                env={**os.environ, **guest.variables},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        threading.Thread(target=self._read, args=(self._process,), daemon=True).start()
        threading.Thread(target=self._end_with, args=(self._process,), daemon=True).start()
        self.tell(pickle.dumps((guest.briefing, self._stand_ins)))

    def tell(self, packed: bytes) -> None:
        # If the guest has gone, listen says so.
        with suppress(OSError):
            self._line.send_bytes(packed)

    def listen(self) -> list[bytes]:
        said = []
        with suppress(queue.Empty):
            said.append(self._said.get(timeout=_LISTEN_SECONDS))
            while True:
                said.append(self._said.get_nowait())
        return said

    def stop(self, gently: bool) -> None:
        """Gently, the guest tears its fixtures down and closes its simulations first."""
        if self._process is not None:
            if gently:
                self.tell(pickle.dumps(False))
            else:
                self._process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_LEAVE_SECONDS if gently else 1)
            self._process.kill()
            self._end_with(self._process)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _end_with(self, process: "subprocess.Popen[bytes]") -> None:
        """What the guest started would otherwise stay, and hold its line open."""
        process.wait()
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)

    def _read(self, process: "subprocess.Popen[bytes]") -> None:
        with suppress(EOFError, OSError):
            while True:
                self._said.put(self._line.recv_bytes())
        code, output = process.wait(), ""
        with suppress(OSError):
            output = tail(os.path.join(self._folder, "output")).replace(self._copy, "")
        self._said.put(pickle.dumps(Ended(code, output)))


def tail(log: str) -> str:
    with open(log, "rb") as file:
        file.seek(max(0, os.path.getsize(log) - _TAIL_BYTES))
        return file.read().decode(errors="replace").strip()
