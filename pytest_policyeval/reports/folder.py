"""The results folder. Files appear whole or not at all, and only files of ours are replaced."""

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

if TYPE_CHECKING:
    from filelock import BaseFileLock

REPORT, EPISODES, JUNIT = "report.json", "episodes.csv", "junit.xml"
PAGE, SUMMARY = "report.html", "summary.md"

# How each of our files begins. A list of files would not survive being copied between CI jobs.
_SIGNATURES = {
    REPORT: rb'"schema_version":\s*\d+,\s*"run_id"',
    EPISODES: rb"evaluation\W{1,3}role\W{1,3}checkpoint",
    JUNIT: rb'<testsuites[^>]* name="policyeval"',
    PAGE: rb'<meta name="generator" content="policyeval">',
    SUMMARY: rb"<!-- policyeval -->",
}
_STALE = ".stale"
_LOCK, _STAGING = ".policyeval.lock", ".policyeval-writing-"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class ResultsFolder:
    """One run holds it from `prepare` to `release`, so that no other run's files can pass for its own."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock: BaseFileLock | None = None

    def retire(self) -> None:
        """Rename an earlier run's files, so that they neither pass for this run's nor are lost if it fails."""
        with self._errors(), ExitStack() as stack:
            if not any(map(self._is_ours, _SIGNATURES)):
                return
            if self._lock is None:
                self._claim()
                stack.callback(self.release)
            for name in _SIGNATURES:
                if self._is_ours(name) and self._is_free(name + _STALE):
                    (self.path / name).replace(self.path / (name + _STALE))

    def prepare(self) -> None:
        """Find out now, not after the episodes, if the results could not be written."""
        with self._errors():
            self.path.mkdir(parents=True, exist_ok=True)
            self._claim()
            self.retire()
            for name in _SIGNATURES:
                if os.path.lexists(self.path / name):
                    raise PolicyEvalError(
                        f"{self.path / name} is in the way, and is not replaced because policyeval may not have "
                        "written it. Move it, or choose another --policy-out."
                    )
            for left_by_a_kill in self.path.glob(f"{_STAGING}*") if self._lock else ():
                shutil.rmtree(left_by_a_kill, ignore_errors=True)
            with tempfile.TemporaryFile(dir=self.path, buffering=0) as probe:
                # A full disk still takes an empty file.
                probe.write(b"\n")

    def publish(self, reports: Mapping[str, bytes], recordings: Mapping[str, Path]) -> None:
        """Write every file before showing any, and show report.json last."""
        with self._errors():
            self.path.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.path, prefix=_STAGING) as staging:
                drafts = {name: Path(staging, str(index)) for index, name in enumerate([*recordings, *reports])}
                for name, source in recordings.items():
                    shutil.move(source, drafts[name])
                for name, content in reports.items():
                    with replacing(drafts[name]) as draft:
                        draft.write_bytes(content)
                self._remove_stale()
                # After a kill from here on, this tells the next run which recordings to remove.
                if self._is_free(REPORT + _STALE):
                    drafts[REPORT] = drafts[REPORT].replace(self.path / (REPORT + _STALE))
                for name in sorted(drafts, key=lambda name: name == REPORT):
                    (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                    drafts[name].replace(self.path / name)

    def release(self) -> None:
        if self._lock is not None:
            self._lock.release()
            self._lock = None

    def _claim(self) -> None:
        """The system releases the lock of a process that dies."""
        from filelock import FileLock, Timeout

        lock = FileLock(self.path / _LOCK, timeout=0, thread_local=False)
        try:
            lock.acquire()
        except Timeout:
            raise PolicyEvalError(
                f"another run is writing to {self.path}. Wait for it, or give each run its own --policy-out."
            ) from None
        except (OSError, NotImplementedError):
            # Some file systems have no locks. One that takes no files either is found out by what is written next.
            return
        self._lock = lock

    def _remove_stale(self) -> None:
        """The earlier report names its own recordings. Other files in that folder stay."""
        if self._is_ours(REPORT + _STALE):
            with suppress(ValueError, KeyError, TypeError):
                report = json.loads((self.path / (REPORT + _STALE)).read_bytes())
                for recording in (each for evaluation in report["evaluations"] for each in evaluation["recordings"]):
                    for name in recording["files"].values():
                        (self.path / RECORDINGS / Path(name).name).unlink(missing_ok=True)
                for evaluation in report["evaluations"]:
                    if evaluation["traces"]:
                        self._remove_traces(self.path / traces_folder(evaluation["name"]))
            with suppress(OSError):
                (self.path / RECORDINGS).rmdir()
        for name in _SIGNATURES:
            if self._is_ours(name + _STALE):
                (self.path / (name + _STALE)).unlink()

    def _remove_traces(self, root: Path) -> None:
        episodes = list(root.glob("*/episode-*"))
        for episode in episodes:
            for name in ("physics.jsonl", "result.json"):
                (episode / name).unlink(missing_ok=True)
        for folder in (*episodes, *{episode.parent for episode in episodes}, root, root.parent):
            with suppress(OSError):
                folder.rmdir()

    def _is_free(self, name: str) -> bool:
        return not os.path.lexists(self.path / name) or self._is_ours(name)

    def _is_ours(self, name: str) -> bool:
        if not (self.path / name).is_file():
            return False
        with open(self.path / name, "rb") as file:
            return re.search(_SIGNATURES[name.removesuffix(_STALE)], file.read(512)) is not None

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            earlier = " The report there is an earlier run's." if os.path.isfile(self.path / REPORT) else ""
            cure = "Free some space, or choose" if error.errno in _NO_ROOM else "Choose"
            raise PolicyEvalError(
                f"the results cannot be written to {self.path}: {error.strerror}.{earlier} {cure} another --policy-out."
            ) from None
