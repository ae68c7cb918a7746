"""This module finds the results folders in and below the folders that a user names."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NoReturn

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.reports.folder import STALE
from pytest_policyeval.reports.write import EPISODES, REPORT

# Other programs use these file names too. Ours hold these words near their start.
_MARKERS = {REPORT: (b"schema_version", b"run_id"), EPISODES: (b"evaluation", b"ended_by")}


def results_folders(named: Sequence[Path]) -> list[Path]:
    """Return each results folder once, in an order that does not depend on that of `named`."""
    found: dict[Path, Path] = {}
    for top in sorted(named):
        if not top.is_dir():
            fault = "is a file" if top.exists() else "does not exist"
            raise PolicyEvalError(f"{top} {fault}. Name the folder that holds {REPORT} and {EPISODES}.")
        below = list(_walk(top))
        if not below:
            raise PolicyEvalError(f"{top} holds no results: no {REPORT} of policyeval's is in it or below it.")
        for folder in below:
            found.setdefault(folder.resolve(), folder)
    return sorted(found.values())


def _walk(top: Path) -> Iterator[Path]:
    def fail(error: OSError) -> NoReturn:
        raise error

    seen = set()
    for name, children, files in os.walk(top, onerror=fail, followlinks=True):
        folder = Path(name)
        children.sort()
        real = folder.resolve()
        if real in seen:
            # A link led back to a folder that was already searched.
            children.clear()
        elif _holds_results(folder, files):
            yield folder
        seen.add(real)


def _holds_results(folder: Path, files: Sequence[str]) -> bool:
    """Return whether the folder holds a whole result.

    Half a result is an error, because leaving it out would change the table silently.
    """
    if REPORT in files and EPISODES in files:
        return True
    for name, other in ((REPORT, EPISODES), (EPISODES, REPORT)):
        if name in files and _is_ours(folder / name):
            raise PolicyEvalError(f"{folder} has {name} but no {other}. Both are needed: copy the whole folder.")
    if any(name + STALE in files and _is_ours(folder / (name + STALE)) for name in _MARKERS):
        raise PolicyEvalError(
            f"{folder} has only {STALE} files: its last run is still going, or gave no valid result. "
            "Run it again, or leave the folder out."
        )
    return False


def _is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        # Without its zero bytes, UTF-16 reads as ASCII.
        head = file.read(1024).replace(b"\0", b"")
    return all(word in head for word in _MARKERS[path.name.removesuffix(STALE)])
