"""`--policy-timeout`: ending a batch that hangs, in three steps of growing force."""

import faulthandler
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import pytest

from pytest_policyeval.plugin.signals import interrupt_on_sigterm

_GRACE_SECONDS = 3.0


class Watchdog:
    """Make one while pytest is not capturing output."""

    def __init__(self, config: pytest.Config, seconds: float | None, report: Callable[[str], None]) -> None:
        self._seconds = None if config.getoption("usepdb") else seconds
        self._report = report
        if self._seconds is not None:
            self._can_interrupt = interrupt_on_sigterm(config) and hasattr(signal, "pthread_kill")
            self._stderr = os.dup(2)
            config.add_cleanup(lambda: os.close(self._stderr))

    @contextmanager
    def watching(self, what: str) -> Iterator[None]:
        if self._seconds is None:
            yield
            return
        seconds = min(self._seconds, 1e8)
        done = threading.Event()
        thread = threading.Thread(target=self._watch, args=(what, seconds, threading.get_ident(), done), daemon=True)
        thread.start()
        # Native code that holds the interpreter's lock keeps the thread from running. This needs no lock.
        faulthandler.dump_traceback_later(seconds + 2 * _GRACE_SECONDS, exit=True, file=self._stderr)
        try:
            yield
        finally:
            done.set()
            faulthandler.cancel_dump_traceback_later()

    def _watch(self, what: str, seconds: float, watched: int, done: threading.Event) -> None:
        if done.wait(seconds):
            return
        where = "".join(traceback.format_stack(sys._current_frames()[watched], limit=3)).rstrip()
        reason = (
            f"{what} timed out: it took longer than --policy-timeout, {seconds:g} s. If it is slow and not stuck, "
            f"raise the limit or lower the batch. It was at:\n{where}"
        )
        self._report(reason)
        if self._can_interrupt and not done.is_set():
            signal.pthread_kill(watched, signal.SIGTERM)
        if not done.wait(_GRACE_SECONDS):
            os.write(self._stderr, f"\npolicyeval: {reason}\n".encode(errors="replace"))
            os._exit(pytest.ExitCode.INTERRUPTED)
