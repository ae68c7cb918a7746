"""This module makes SIGTERM an interruption, so that a cancelled CI job ends as after Ctrl-C."""

import signal
import threading
from types import FrameType

import pytest


class Terminated(KeyboardInterrupt):
    """This is raised in the main thread when the process receives SIGTERM."""


def interrupt_on_sigterm(config: pytest.Config) -> bool:
    """Make SIGTERM raise `Terminated` until pytest ends.

    Returns:
        Whether the handler was installed. Only the main thread can install one.
    """
    if threading.current_thread() is not threading.main_thread():
        return False
    previous = signal.signal(signal.SIGTERM, _raise_terminated)
    if previous is None:
        # The previous handler was not installed from Python, so it cannot be put back.
        previous = signal.SIG_DFL

    def restore() -> None:
        signal.signal(signal.SIGTERM, previous)

    config.add_cleanup(restore)
    return True


def _raise_terminated(number: int, frame: FrameType | None) -> None:
    raise Terminated("SIGTERM")


def cancellation(error: BaseException) -> str | None:
    """Return the message for an error that cancels the run.

    pytest and xdist have subclasses of KeyboardInterrupt for stopping after failures, which is no cancellation.
    """
    signals: dict[type, str] = {KeyboardInterrupt: "SIGINT (Ctrl-C)", Terminated: "SIGTERM"}
    if type(error) in signals:
        return f"the run was cancelled by {signals[type(error)]}."
    if isinstance(error, pytest.exit.Exception):
        return f"the run was cancelled by pytest.exit: {error}."
    return None
