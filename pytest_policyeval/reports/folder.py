"""The results folder. Files appear whole or not at all, and only files of ours are replaced."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from ..records.errors import PolicyEvalError
from ..records.recordings import RECORDINGS, traces_folder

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


class ResultsFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def retire(self) -> None:
        """Rename an earlier run's files, so that they neither pass for this run's nor are lost if it fails."""
        with self._errors():
            for name in _SIGNATURES:
                if self._is_ours(name) and self._is_free(name + _STALE):
                    (self.path / name).replace(self.path / (name + _STALE))

    def prepare(self) -> None:
        """Find out now, not after the episodes, if the results could not be written."""
        self.retire()
        with self._errors():
            for name in _SIGNATURES:
                if os.path.lexists(self.path / name):
                    raise PolicyEvalError(
                        f"{self.path / name} is in the way, and is not replaced because policyeval may not have "
                        "written it. Move it, or choose another --policy-out."
                    )
            nearest = next(folder for folder in (self.path, *self.path.parents) if folder.exists())
            tempfile.TemporaryFile(dir=nearest).close()

    def publish(self, reports: Mapping[str, bytes], recordings: Mapping[str, Path]) -> None:
        """Write every file before showing any, and show report.json last."""
        with self._errors():
            self.path.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.path, prefix=".writing-") as staging:
                drafts = {name: Path(staging, str(index)) for index, name in enumerate([*recordings, *reports])}
                for name, source in recordings.items():
                    shutil.move(source, drafts[name])
                for name, content in reports.items():
                    with open(drafts[name], "wb") as file:
                        file.write(content)
                        os.fsync(file.fileno())
                self._remove_stale()
                for name in sorted(drafts, key=lambda name: name == REPORT):
                    (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                    drafts[name].replace(self.path / name)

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
            raise PolicyEvalError(
                f"the results cannot be written to {self.path}: {error.strerror}. Choose another --policy-out."
            ) from None
