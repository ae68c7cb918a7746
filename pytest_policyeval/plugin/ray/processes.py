"""Functions that end a child process's session and read the end of its log."""

import os
import signal
from contextlib import suppress

_TAIL_BYTES = 4000


def end_session(leader: int) -> None:
    """Kill the process that leads a session, and every other process in that session.

    Killing the leader's process group is not enough, because Ray puts each of its workers in a
    group of its own. Walking the process tree would miss those whose parent has died.
    """
    for pid in _all_pids():
        with suppress(OSError):
            if os.getsid(pid) == leader and os.getpgid(pid) != leader:
                os.kill(pid, signal.SIGKILL)
    # The leader's own group comes last, because the caller may be in it.
    with suppress(OSError):
        os.killpg(leader, signal.SIGKILL)


def _all_pids() -> list[int]:
    if not os.path.isdir("/proc"):
        return []
    return [int(name) for name in os.listdir("/proc") if name.isdecimal()]


def read_log_tail(log: str) -> str:
    """Return the last few kilobytes of a log file."""
    with open(log, "rb") as file:
        file.seek(max(0, os.path.getsize(log) - _TAIL_BYTES))
        return file.read().decode(errors="replace").strip()
