"""SIGTERM as an interruption, so that a cancelled CI job ends like Ctrl-C and not like a crash."""

from __future__ import annotations

import signal
import threading
from types import FrameType

import pytest


class Terminated(KeyboardInterrupt):
    pass


def interrupt_on_sigterm(config: pytest.Config) -> bool:
    """Until pytest ends. False where that cannot be done, which is outside the main thread."""
    if threading.current_thread() is not threading.main_thread():
        return False

    def interrupt(number: int, frame: FrameType | None) -> None:
        raise Terminated("SIGTERM")

    before = signal.signal(signal.SIGTERM, interrupt)
    config.add_cleanup(lambda: _restore(before))
    return True


def _restore(handler: signal._HANDLER) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL if handler is None else handler)
