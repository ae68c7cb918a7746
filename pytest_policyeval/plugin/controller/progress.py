"""The live progress bar, on the line below pytest's own output."""

import os
import shutil
import threading
import time
from collections.abc import Generator

import pytest

_REDRAW_SECONDS = 0.1
# Make room for a line below, remember the cursor, clear that line, write to it, and go back.
_BELOW = "\x1bD\x1b[A\x1b7\x1b[B\r\x1b[K{}\x1b8"


class ProgressBar:
    """A plugin, so that it can get out of the way whenever pytest prints."""

    def __init__(self, config: pytest.Config) -> None:
        # While a test runs, pytest points the usual descriptor at its capture file.
        self._terminal: int | None = os.dup(1)
        config.add_cleanup(self._close)
        self._lock = threading.RLock()
        self._shown = False
        # The time and the count at the first progress, which comes after imports and loading.
        self._started: tuple[float, float] | None = None
        self._due = 0.0
        self._columns = shutil.get_terminal_size().columns

    @staticmethod
    def fits(config: pytest.Config) -> bool:
        """Not where the user's prints or live logs would mix with it."""
        shared = config.getoption("capture", "no") in ("no", "tee-sys") or config.getoption("log_cli_level", None)
        return os.isatty(1) and os.environ.get("TERM") != "dumb" and not shared

    def draw(self, done: float, planned: int) -> None:
        now = time.monotonic()
        with self._lock:
            self._started = self._started or ((now, done) if done else None)
            if now < self._due or not planned:
                return
            self._due = now + _REDRAW_SECONDS
            filled = int(24 * done / planned)
            text = f"simulating [{'#' * filled:-<24}] {int(done):,}/{planned:,} episodes"
            if done == planned:
                text = "recording episodes"
            elif self._started and now - self._started[0] > 1 and done > self._started[1]:
                rate = (done - self._started[1]) / (now - self._started[0])
                text += f", about {(planned - done) / rate:,.0f} s left"
            self._write(text[: self._columns - 1])

    def clear(self) -> None:
        with self._lock:
            if self._shown:
                self._write("")

    def _write(self, text: str) -> None:
        self._shown = bool(text)
        if self._terminal is not None:
            os.write(self._terminal, _BELOW.format(text).encode())

    def _close(self) -> None:
        with self._lock:
            self.clear()
            if self._terminal is not None:
                os.close(self._terminal)
            self._terminal = None

    def _aside(self) -> Generator[None, object, object]:
        with self._lock:
            self.clear()
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_logstart(self) -> Generator[None, object, object]:
        return (yield from self._aside())

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_logreport(self) -> Generator[None, object, object]:
        return (yield from self._aside())

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_logfinish(self) -> Generator[None, object, object]:
        return (yield from self._aside())

    def pytest_enter_pdb(self) -> None:
        self.clear()

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        self._close()
