"""The files that a key rests on: whose they are, what they hold, and whether they have changed since."""

import hashlib
import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

# No Python reaches a project's code this soon, and the clocks of files and of processes tick more coarsely than 1 ms.
_STARTUP_SECONDS = 0.03

Signature = tuple[int, ...] | None


class NotCached(Exception):
    """Something that shapes the episodes cannot be keyed. The text completes "is not cached, because"."""

    def __init__(self, why: str, *, lasting: bool = False) -> None:
        super().__init__(why)
        #: Whether it lies in the nature of the thing, so that every worker finds the same.
        self.lasting = lasting


class Unhashable(NotCached):
    """A live value is the cause."""


def digest(*parts: object) -> str:
    """Of plain data."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def signature(path: str) -> Signature:
    """Changes with any write, even one that sets the modification time back."""
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    return (found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)


def process_start() -> float:
    """No module of this process was read before this time."""
    if sys.platform == "linux":
        with suppress(OSError):
            ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
            age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
            return time.time() - age + _STARTUP_SECONDS
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        command = ["ps", "-o", "lstart=", "-p", str(os.getpid())]
        started = subprocess.check_output(command, text=True, env={"PATH": os.defpath, "LC_ALL": "C"})
        return time.mktime(time.strptime(started.strip()))
    return time.time()


class Files:
    """Hashes each file once, and remembers how it was at the time."""

    def __init__(self, root: Path, since: float) -> None:
        self._root = os.path.join(root, "")
        self._since = since
        self._hashes: dict[tuple[str, Signature], str] = {}

    def name(self, path: str) -> str:
        """The same in any checkout of the project."""
        return "<root>/" + path[len(self._root) :] if (path + os.sep).startswith(self._root) else path

    def shown(self, path: str) -> str:
        return self.name(path).removeprefix("<root>/")

    def content(self, path: str) -> str:
        """A file's hash, or that of the names in a folder."""
        found = signature(path)
        try:
            if os.path.isdir(path):
                return digest(sorted(name for name in os.listdir(path) if name != "__pycache__"))
            if found is None:
                return "missing"
            if not os.path.isfile(path):
                raise NotCached(f"it reads {self.shown(path)}, which is not a regular file")
            if (path, found) not in self._hashes:
                with open(path, "rb") as file:
                    self._hashes[path, found] = hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise NotCached(f"{self.shown(path)} cannot be read ({error.strerror})") from None
        return self._hashes[path, found]

    def as_imported(self, path: str) -> Signature:
        """The signature of code, which must be on disk as this process may have loaded it."""
        found = signature(path)
        if not found:
            raise NotCached(f"its source file {self.shown(path)} is gone")
        if found[-1] / 1e9 > self._since:
            raise NotCached(f"{self.shown(path)} was changed after Python started, so older code may be running")
        return found
