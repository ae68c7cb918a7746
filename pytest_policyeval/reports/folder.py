"""This module manages the results folder.

Files appear whole or not at all, and only files that policyeval wrote are replaced.
"""

import errno
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_policyeval.base.atomic_write import replacing
from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.schema.recordings import RECORDINGS, traces_folder

from .write import PAGE, REPORT, REPORTS

if TYPE_CHECKING:
    from filelock import BaseFileLock

__all__ = ["PAGE", "STALE", "ResultsFolder"]

# The suffix of an earlier run's files while a later run is in progress.
STALE = ".stale"

_SIGNATURES = {report.file_name: report.signature for report in REPORTS}
_SIGNATURE_BYTES = 512
_LOCK_FILE = ".policyeval.lock"
_STAGING_PREFIX = ".policyeval-writing-"
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class ResultsFolder:
    """A results folder holds the reports and recordings of one run.

    A run locks it from `prepare` to `release`, so that no other run's files are taken for its own.

    Args:
        path: The folder. It need not exist yet.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock: BaseFileLock | None = None
        self._retired: list[str] = []

    def retire(self) -> None:
        """Mark an earlier run's files as stale.

        They are then neither taken for this run's nor lost if this run fails.
        """
        with self._explaining_errors(), ExitStack() as stack:
            if not any(map(self._is_ours, _SIGNATURES)):
                return
            if self._lock is None:
                self._acquire_lock()
                stack.callback(self.release)
            for name in _SIGNATURES:
                if self._is_ours(name) and self._is_free(name + STALE):
                    (self.path / name).replace(self.path / (name + STALE))
                    self._retired.append(name)

    def restore(self) -> None:
        """Undo this run's `retire`, before it has written anything."""
        with self._explaining_errors():
            while self._retired:
                name = self._retired.pop()
                (self.path / (name + STALE)).replace(self.path / name)

    def prepare(self) -> None:
        """Lock the folder, and check that it can be written before any episode runs."""
        with self._explaining_errors():
            self.path.mkdir(parents=True, exist_ok=True)
            self._acquire_lock()
            self.retire()
            for name in _SIGNATURES:
                if os.path.lexists(self.path / name):
                    raise PolicyEvalError(
                        f"{self.path / name} is in the way, and is not replaced because policyeval may not have "
                        "written it. Move it, or choose another --policy-out."
                    )
            if self._lock is not None:
                # With the lock held, a staging folder can only be left from a run that was killed.
                for leftover in self.path.glob(f"{_STAGING_PREFIX}*"):
                    shutil.rmtree(leftover, ignore_errors=True)
            with tempfile.TemporaryFile(dir=self.path, buffering=0) as probe:
                # A full disk still takes an empty file.
                probe.write(b"\n")

    def publish(self, reports: Mapping[str, bytes], recordings: Mapping[str, Path]) -> None:
        """Write every file to a staging folder, then move them into place, report.json last.

        Args:
            reports: The content of each report, by its file name.
            recordings: Temporary files to move here, by their path within the folder.
        """
        with self._explaining_errors():
            self.path.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.path, prefix=_STAGING_PREFIX) as staging:
                names = [*recordings, *reports]
                drafts = {name: Path(staging, str(index)) for index, name in enumerate(names)}
                for name, source in recordings.items():
                    shutil.move(source, drafts[name])
                for name, content in reports.items():
                    with replacing(drafts[name]) as draft:
                        draft.write_bytes(content)
                self._remove_stale()
                # If the run is killed below, this tells the next run which recordings to remove.
                if self._is_free(REPORT + STALE):
                    drafts[REPORT] = drafts[REPORT].replace(self.path / (REPORT + STALE))
                for name in sorted(drafts, key=lambda name: name == REPORT):
                    (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                    drafts[name].replace(self.path / name)

    def release(self) -> None:
        """Unlock the folder."""
        if self._lock is not None:
            self._lock.release()
            self._lock = None

    def _acquire_lock(self) -> None:
        """Take the lock. The operating system releases it if this process dies."""
        from filelock import FileLock, Timeout

        lock = FileLock(self.path / _LOCK_FILE, timeout=0, thread_local=False)
        try:
            lock.acquire()
        except Timeout:
            raise PolicyEvalError(
                f"another run is writing to {self.path}. Wait for it, or give each run its own --policy-out."
            ) from None
        except (OSError, NotImplementedError):
            # Some file systems have no locks. If this one is not writable, the next write fails.
            return
        self._lock = lock

    def _remove_stale(self) -> None:
        """Remove the earlier run's reports, recordings and traces."""
        if self._is_ours(REPORT + STALE):
            with suppress(ValueError, KeyError, TypeError):
                self._remove_files_named_in(self.path / (REPORT + STALE))
            with suppress(OSError):
                (self.path / RECORDINGS).rmdir()
        for name in _SIGNATURES:
            if self._is_ours(name + STALE):
                (self.path / (name + STALE)).unlink()

    def _remove_files_named_in(self, report: Path) -> None:
        """Remove the recordings and traces that a report names. Other files beside them stay."""
        evaluations = json.loads(report.read_bytes())["evaluations"]
        for evaluation in evaluations:
            found = [case for search in evaluation.get("searches", ()) for case in search["cases"]]
            owners = [evaluation, *found, *evaluation.get("cases", ())]
            for recording in (recording for owner in owners for recording in owner["recordings"]):
                for name in recording["files"].values():
                    (self.path / RECORDINGS / Path(name).name).unlink(missing_ok=True)
        for evaluation in evaluations:
            if evaluation["traces"]:
                self._remove_traces(self.path / traces_folder(evaluation["name"]))

    def _remove_traces(self, root: Path) -> None:
        episodes = list(root.glob("*/episode-*"))
        for episode in episodes:
            for name in ("physics.jsonl", "result.json"):
                (episode / name).unlink(missing_ok=True)
        roles = {episode.parent for episode in episodes}
        for folder in (*episodes, *roles, root, root.parent):
            with suppress(OSError):
                folder.rmdir()

    def _is_free(self, name: str) -> bool:
        """Return whether writing to this name would destroy no file of the user's."""
        return not os.path.lexists(self.path / name) or self._is_ours(name)

    def _is_ours(self, name: str) -> bool:
        if not (self.path / name).is_file():
            return False
        with open(self.path / name, "rb") as file:
            head = file.read(_SIGNATURE_BYTES)
        return re.search(_SIGNATURES[name.removesuffix(STALE)], head) is not None

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            message = f"the results cannot be written to {self.path}: {error.strerror}."
            if os.path.isfile(self.path / REPORT):
                message += " The report there is an earlier run's."
            if error.errno in _DISK_FULL:
                message += " Free some space, or choose another --policy-out."
            else:
                message += " Choose another --policy-out."
            raise PolicyEvalError(message) from None
