"""Hashing the files that a cache key depends on, and noticing when they change."""

import hashlib
import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

# Python takes longer than this to reach a project's code. The allowance is needed because the
# clocks of files and of processes tick more coarsely than 1 ms.
_STARTUP_SECONDS = 0.03
# The index of starttime in /proc/self/stat, counted from the field after the command's name.
_START_TIME_FIELD = 19

# A file's inode, size, modification time and change time in ns, or None if it does not exist.
Signature = tuple[int, ...] | None


class NotCached(Exception):
    """Something that affects the episodes cannot be put into a cache key.

    Args:
        why: A clause that completes "is not cached, because".
        lasting: Whether the cause is permanent, so that every worker will find the same.
    """

    def __init__(self, why: str, *, lasting: bool = False) -> None:
        super().__init__(why)
        self.lasting = lasting


class Unhashable(NotCached):
    """A value in memory cannot be hashed."""


def digest(*parts: object) -> str:
    """Return the SHA-256 of data that JSON can represent."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def signature(path: str) -> Signature:
    """Return a value that changes with any write, even one that sets the modification time back."""
    try:
        stat = os.stat(path)
    except (OSError, ValueError):
        return None
    return (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


def process_start() -> float:
    """Return a Unix time, in seconds, before which this process read no module.

    On Linux, psutil's start time is up to a second early, because it adds a boot time in whole
    seconds. A file that was saved just before the run would then seem to be newer than it.
    """
    if sys.platform == "linux":
        with suppress(OSError):
            fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
            ticks = int(fields[_START_TIME_FIELD])
            age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
            return time.time() - age + _STARTUP_SECONDS
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        command = ["ps", "-o", "lstart=", "-p", str(os.getpid())]
        started = subprocess.check_output(command, text=True, env={"PATH": os.defpath, "LC_ALL": "C"})
        return time.mktime(time.strptime(started.strip()))
    return time.time()


class Files:
    """A memo of file hashes, which hashes each version of a file once.

    Args:
        root: The project's folder.
        since: The Unix time, in seconds, from which this process may have imported modules.
    """

    def __init__(self, root: Path, since: float) -> None:
        self._root = os.path.join(root, "")
        self._since = since
        self._hashes: dict[tuple[str, Signature], str] = {}

    def name(self, path: str) -> str:
        """Return a name for a path that is the same in any checkout of the project."""
        if (path + os.sep).startswith(self._root):
            return "<root>/" + path[len(self._root) :]
        return path

    def shown(self, path: str) -> str:
        """Return a path as messages show it."""
        return self.name(path).removeprefix("<root>/")

    def content(self, path: str) -> str:
        """Return the hash of a file, or of the names in a folder."""
        current = signature(path)
        try:
            if os.path.isdir(path):
                return digest(sorted(name for name in os.listdir(path) if name != "__pycache__"))
            if current is None:
                return "missing"
            if not os.path.isfile(path):
                raise NotCached(f"it reads {self.shown(path)}, which is not a regular file")
            if (path, current) not in self._hashes:
                with open(path, "rb") as file:
                    self._hashes[path, current] = hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise NotCached(f"{self.shown(path)} cannot be read ({error.strerror})") from None
        return self._hashes[path, current]

    def as_imported(self, path: str) -> Signature:
        """Return a source file's signature, or raise `NotCached` if it may have changed since import."""
        current = signature(path)
        if not current:
            raise NotCached(f"its source file {self.shown(path)} is gone")
        changed_at = current[-1] / 1e9
        if changed_at > self._since:
            raise NotCached(f"{self.shown(path)} was changed after Python started, so older code may be running")
        return current
