"""The plugin uses this file to tell `policyeval run` that its pytest came to an orderly end."""

import json
from pathlib import Path
from typing import NamedTuple

# This environment variable names the file.
VERDICT_FILE = "POLICYEVAL_VERDICT_FILE"


class ExitStatus(NamedTuple):
    """This is the exit code that the plugin decided on, and the results folder if the run wrote to one."""

    code: int | None = None
    results: str | None = None


def write_exit_status(path: Path, status: ExitStatus) -> None:
    path.write_text(json.dumps(status._asdict()))


def read_exit_status(path: Path) -> ExitStatus:
    """Return what the plugin wrote, which is nothing if it never got that far."""
    if not path.exists():
        return ExitStatus()
    return ExitStatus(**json.loads(path.read_bytes() or b"{}"))
