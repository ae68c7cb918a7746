"""This module draws the live progress bar, on the line below pytest's own output.

pytest leaves the cursor in the middle of its line of dots. A library's live display, such as
rich's, would erase that line, so the bar is drawn with escape codes that put the cursor back.
"""

import os
import shutil
import threading
import time
from collections.abc import Generator
from typing import NamedTuple

import pytest

_REDRAW_SECONDS = 0.1
# The time left is shown only after the speed has been measured for this long.
_ESTIMATE_AFTER_SECONDS = 1.0
_BAR_COLUMNS = 24

_MAKE_ROOM_BELOW = "\x1bD\x1b[A"
_SAVE_CURSOR = "\x1b7"
_CLEAR_LINE_BELOW = "\x1b[B\r\x1b[K"
_RESTORE_CURSOR = "\x1b8"


class _ProgressPoint(NamedTuple):
    """This is how many episodes were done at a time, in seconds on the monotonic clock."""

    seconds: float
    done: float


class ProgressBar:
    """The bar is a pytest plugin, so that it can clear itself whenever pytest prints."""

    def __init__(self, config: pytest.Config) -> None:
        # While a test runs, pytest points descriptor 1 at its capture file.
        self._terminal: int | None = os.dup(1)
        config.add_cleanup(self._close)
        self._lock = threading.RLock()
        self._visible = False
        # Speed is measured from the first progress, so that imports and loading do not count.
        self._first_progress: _ProgressPoint | None = None
        self._next_redraw = 0.0
        self._columns = shutil.get_terminal_size().columns

    @staticmethod
    def fits(config: pytest.Config) -> bool:
        """Return whether there is a terminal on which no prints or live logs would mix with the bar."""
        if config.getoption("capture", "no") in ("no", "tee-sys"):
            return False
        if config.getoption("log_cli_level", None):
            return False
        return os.isatty(1) and os.environ.get("TERM") != "dumb"

    def draw(self, done: float, planned: int) -> None:
        """Update the bar, at most ten times a second.

        Args:
            done: The number of episodes simulated so far. It may be fractional.
            planned: The number of episodes in the whole run.
        """
        now = _ProgressPoint(time.monotonic(), done)
        with self._lock:
            if self._first_progress is None and done:
                self._first_progress = now
            if now.seconds < self._next_redraw or not planned:
                return
            self._next_redraw = now.seconds + _REDRAW_SECONDS
            text = self._text(now, planned)
            self._write(text[: self._columns - 1])

    def clear(self) -> None:
        """Erase the bar until it is next drawn."""
        with self._lock:
            if self._visible:
                self._write("")

    def _text(self, now: _ProgressPoint, planned: int) -> str:
        if now.done == planned:
            return "recording episodes"
        filled = int(_BAR_COLUMNS * now.done / planned)
        bar = ("#" * filled).ljust(_BAR_COLUMNS, "-")
        text = f"simulating [{bar}] {int(now.done):,}/{planned:,} episodes"

        first = self._first_progress
        if first is None:
            return text
        elapsed = now.seconds - first.seconds
        if elapsed > _ESTIMATE_AFTER_SECONDS and now.done > first.done:
            episodes_per_second = (now.done - first.done) / elapsed
            text += f", about {(planned - now.done) / episodes_per_second:,.0f} s left"
        return text

    def _write(self, text: str) -> None:
        self._visible = bool(text)
        if self._terminal is not None:
            output = _MAKE_ROOM_BELOW + _SAVE_CURSOR + _CLEAR_LINE_BELOW + text + _RESTORE_CURSOR
            os.write(self._terminal, output.encode())

    def _close(self) -> None:
        with self._lock:
            self.clear()
            if self._terminal is not None:
                os.close(self._terminal)
            self._terminal = None

    def _hide_during_hook(self) -> Generator[None, object, object]:
        """Clear the bar, and keep other threads from drawing it while pytest prints."""
        with self._lock:
            self.clear()
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_logstart(self) -> Generator[None, object, object]:
        return (yield from self._hide_during_hook())

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_logreport(self) -> Generator[None, object, object]:
        return (yield from self._hide_during_hook())

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_logfinish(self) -> Generator[None, object, object]:
        return (yield from self._hide_during_hook())

    def pytest_enter_pdb(self) -> None:
        self.clear()

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        self._close()
