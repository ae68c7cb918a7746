"""The results folder. Files appear whole or not at all, and only files of ours are replaced."""

import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from ..records.errors import PolicyEvalError

REPORT, EPISODES, JUNIT = "report.json", "episodes.csv", "junit.xml"

# How each of our files begins. A list of files would not survive being copied between CI jobs.
_SIGNATURES = {
    REPORT: rb'"schema_version":\s*\d+,\s*"run_id"',
    EPISODES: rb"evaluation\W{1,3}role\W{1,3}checkpoint",
    JUNIT: rb'<testsuites[^>]* name="policyeval"',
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

    def publish(self, files: Mapping[str, bytes]) -> None:
        """Write every file before showing any, and show report.json last."""
        with self._errors():
            self.path.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.path, prefix=".writing-") as staging:
                for name, content in files.items():
                    with open(Path(staging, name), "wb") as file:
                        file.write(content)
                        os.fsync(file.fileno())
                for name in sorted(files, key=lambda name: name == REPORT):
                    Path(staging, name).replace(self.path / name)
            for name in _SIGNATURES:
                if self._is_ours(name + _STALE):
                    (self.path / (name + _STALE)).unlink()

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
