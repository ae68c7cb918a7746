"""`policyeval run` runs pytest as a child process.

The exit code is then 2 even after a crash that leaves no plugin to set it.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.base.exit_status_file import VERDICT_FILE, read_exit_status
from pytest_policyeval.reports.folder import ResultsFolder

_UNTRUSTWORTHY = 2
# Ctrl-C reaches the child by itself. It is told to stop only if it has not done so by then.
_FORWARD_AFTER_SECONDS = 1.0
_KILL_AFTER_SECONDS = 15.0


class _Exit(NamedTuple):
    code: int
    # Whether this process was asked to stop while the child ran.
    cancelled: bool


class _StopRequest(NamedTuple):
    signal_number: int
    received_at: float


def run_pytest(arguments: Sequence[str]) -> int:
    """Run pytest, and return its exit code if the plugin confirmed that code, or else 2.

    Args:
        arguments: pytest's command-line arguments.
    """
    with tempfile.TemporaryDirectory() as folder:
        status_file = Path(folder, "verdict.json")
        # -P keeps the working directory off the import path, as the pytest command does.
        command = [sys.executable, "-P", "-m", "pytest", *arguments]
        child = subprocess.Popen(command, env={**os.environ, VERDICT_FILE: str(status_file)})
        code, cancelled = _wait(child)
        status = read_exit_status(status_file)
    confirmed = code == status.code
    if confirmed and (code == _UNTRUSTWORTHY or not cancelled):
        return code

    if status.results:
        with suppress(PolicyEvalError):
            ResultsFolder(Path(status.results)).retire()
    if code < 0:
        ending = f"was killed by {signal.Signals(-code).name}"
    else:
        ending = f"exited with {code}"
    print(f"policyeval: ERROR: pytest {ending} without giving a valid result.", file=sys.stderr)
    return _UNTRUSTWORTHY


def _wait(child: "subprocess.Popen[bytes]") -> _Exit:
    """Wait for the child, and pass on any request to stop."""
    requests: list[_StopRequest] = []

    def note_request(signal_number: int, frame: object) -> None:
        requests.append(_StopRequest(signal_number, time.monotonic()))

    signal.signal(signal.SIGINT, note_request)
    signal.signal(signal.SIGTERM, note_request)
    forwarded = False
    while True:
        with suppress(subprocess.TimeoutExpired):
            return _Exit(child.wait(0.1), cancelled=bool(requests))
        if not requests:
            continue
        first = requests[0]
        waited = time.monotonic() - first.received_at
        should_forward = first.signal_number == signal.SIGTERM or waited > _FORWARD_AFTER_SECONDS
        if should_forward and not forwarded:
            forwarded = True
            child.terminate()
        if waited > _KILL_AFTER_SECONDS:
            child.kill()
