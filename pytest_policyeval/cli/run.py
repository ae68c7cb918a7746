"""`policyeval run`: pytest as a child, so that the exit code is 2 even where no plugin is left to set it."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.base.exit_status_file import VERDICT_FILE
from pytest_policyeval.reports.folder import ResultsFolder

_UNTRUSTWORTHY = 2
# Ctrl-C reaches the child by itself. It is told to stop only if it has not done so by then.
_FORWARD_AFTER_SECONDS = 1.0
_KILL_AFTER_SECONDS = 15.0


def run_pytest(arguments: Sequence[str]) -> int:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "verdict.json")
        # -P keeps the working directory off the import path, as the pytest command does.
        command = [sys.executable, "-P", "-m", "pytest", *arguments]
        code, cancelled = _wait(subprocess.Popen(command, env={**os.environ, VERDICT_FILE: str(file)}))
        verdict = json.loads(file.read_text() or "{}") if file.exists() else {}
    if code == verdict.get("code") and (code == _UNTRUSTWORTHY or not cancelled):
        return code
    if verdict.get("results"):
        with suppress(PolicyEvalError):
            ResultsFolder(Path(verdict["results"])).retire()
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
    print(f"policyeval: ERROR: pytest {how} without giving a valid result.", file=sys.stderr)
    return _UNTRUSTWORTHY


def _wait(child: "subprocess.Popen[bytes]") -> tuple[int, bool]:
    """The child's exit code, and whether this process was asked to stop."""
    requests: list[tuple[int, float]] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, frame: requests.append((number, time.monotonic())))
    forwarded = False
    while True:
        with suppress(subprocess.TimeoutExpired):
            return child.wait(0.1), bool(requests)
        if requests:
            waited = time.monotonic() - requests[0][1]
            if not forwarded and (requests[0][0] == signal.SIGTERM or waited > _FORWARD_AFTER_SECONDS):
                forwarded = True
                child.terminate()
            if waited > _KILL_AFTER_SECONDS:
                child.kill()
