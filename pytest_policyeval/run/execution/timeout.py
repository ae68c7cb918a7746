"""The time-out, which ends a batch that hangs in steps of growing force."""

import faulthandler
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from pytest_policyeval.base.waiting import waiting_for

_GRACE_SECONDS = 3.0
# Timers refuse much longer waits.
_LONGEST_SECONDS = 1e8
_EXIT_CODE = 2


@dataclass(frozen=True)
class Timeout:
    """Limits how long one piece of the user's code may take."""

    # None for no limit.
    seconds: float | None
    # Is told why the run is over. A rollout that still makes steps then stops by itself.
    report: Callable[[str], None]
    # What the user calls the limit.
    setting: str = "--policy-timeout"
    # A signal whose handler raises in the watched thread. None where there is no such handler.
    interrupt: signal.Signals | None = None
    # With a file descriptor for its last words, the process exits if the code cannot be interrupted.
    exit_to: int | None = None

    @contextmanager
    def watching(self, what: str) -> Iterator[None]:
        if self.seconds is None:
            yield
            return
        seconds = min(self.seconds, _LONGEST_SECONDS)
        done = threading.Event()
        threading.Thread(target=self._watch, args=(what, seconds, threading.get_ident(), done), daemon=True).start()
        if self.exit_to is not None:
            # Native code that holds the interpreter's lock keeps that thread from running. This needs no lock.
            faulthandler.dump_traceback_later(seconds + 2 * _GRACE_SECONDS, exit=True, file=self.exit_to)
        try:
            yield
        finally:
            done.set()
            if self.exit_to is not None:
                faulthandler.cancel_dump_traceback_later()

    def _watch(self, what: str, seconds: float, watched_thread: int, done: threading.Event) -> None:
        if done.wait(seconds):
            return
        frame = sys._current_frames()[watched_thread]
        if awaited := waiting_for(frame):
            where = f"It was waiting for {awaited}."
        else:
            where = "It was at:\n" + "".join(traceback.format_stack(frame, limit=3)).rstrip()
        reason = (
            f"{what} timed out: it took longer than {self.setting}, {seconds:g} s. If it is slow and not stuck, "
            f"raise the limit or lower the batch. {where}"
        )
        self.report(reason)
        if self.interrupt is not None and not done.is_set():
            signal.pthread_kill(watched_thread, self.interrupt)
        if self.exit_to is not None and not done.wait(_GRACE_SECONDS):
            os.write(self.exit_to, f"\npolicyeval: {reason}\n".encode(errors="replace"))
            os._exit(_EXIT_CODE)


class TimedOut(KeyboardInterrupt):
    """Interrupts code that hangs. Like Ctrl-C, it passes through that code's `except Exception`."""


@contextmanager
def interrupting_signal() -> Iterator[signal.Signals | None]:
    """Yield a signal that raises `TimedOut` within the block, or None where no handler can be set.

    It is SIGURG, which trainers and job schedulers leave alone.
    """
    if threading.current_thread() is not threading.main_thread() or not hasattr(signal, "pthread_kill"):
        yield None
        return

    def interrupt(*_: object) -> None:
        raise TimedOut

    earlier = signal.signal(signal.SIGURG, interrupt)
    try:
        yield signal.SIGURG
    finally:
        signal.signal(signal.SIGURG, earlier or signal.SIG_DFL)
