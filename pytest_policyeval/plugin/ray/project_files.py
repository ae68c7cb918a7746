"""The files that a machine with no shared disk needs, and the copy of them that it works in.

The copy keeps every absolute path, under a folder of its own, so that relative paths and links lead where they did.
A bulky file arrives as an empty stand-in and is fetched when Python opens it: a project may hold every checkpoint of
every training run, and only the loaders know which of them they read.
"""

import os
import stat
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pytest_policyeval.base.errors import PolicyEvalError

_SMALL_BYTES = 2**20
_ALL_SMALL_BYTES = 2**28
_CHUNK_BYTES = 2**26
_MOST_FILES = 100_000
# Native code reads these, which would see only the stand-in.
_READ_NATIVELY = {
    *(".xml", ".mjcf", ".urdf", ".mjb", ".mjz", ".obj", ".stl", ".msh", ".skn", ".dae", ".ply", ".mtl"),
    *(".png", ".ktx", ".so", ".dylib"),
}
_NOT_THE_PROJECT = ("__pycache__", "node_modules", "site-packages")
# RL Zoo's ENV/config.yml and rsl_rl's params/agent.yaml lie this deep beside a checkpoint.
_BESIDE_DEPTH = 2


@dataclass
class FileManifest:
    """Paths are absolute, as the sender has them."""

    # File -> its permissions.
    files: dict[str, int] = field(default_factory=dict)
    # Those of `files` that are sent at once.
    at_once: set[str] = field(default_factory=set)
    links: dict[str, str] = field(default_factory=dict)
    folders: set[str] = field(default_factory=set)

    def lay_out(self, copy: str) -> None:
        """Make the folders and links, and a stand-in for every file."""
        for folder in {*self.folders, *map(os.path.dirname, [*self.files, *self.links])}:
            os.makedirs(copy + folder, exist_ok=True)
        for path, mode in self.files.items():
            os.close(os.open(copy + path, os.O_CREAT | os.O_WRONLY, mode | 0o600))
        for path, target in self.links.items():
            os.symlink(copy + target, copy + path)


# (file, the next part of its content)
FileChunk = list[tuple[str, bytes]]


def parcels_of(paths: Iterable[str]) -> Iterator[FileChunk]:
    """The files' contents, in parts of a size that is comfortable to send."""
    parcel: FileChunk = []
    size = 0
    for path in paths:
        try:
            with open(path, "rb") as file:
                while part := file.read(_CHUNK_BYTES):
                    parcel.append((path, part))
                    if (size := size + len(part)) >= _CHUNK_BYTES:
                        yield parcel
                        parcel, size = [], 0
        except OSError as error:
            raise PolicyEvalError(f"{path} could not be read to be sent to Ray's workers: {error.strerror}.") from None
    yield parcel


def unpack(parcel: FileChunk, copy: str) -> None:
    for path, part in parcel:
        with open(copy + path, "ab") as file:
            file.write(part)


class Packer:
    def __init__(self, left_out: Iterable[Path]) -> None:
        self.shipment = FileManifest()
        self._left_out = {os.path.realpath(path) for path in left_out}
        self._room = _ALL_SMALL_BYTES
        self._seen: set[tuple[str, str]] = set()

    def add_code(self, path: Path) -> None:
        """A folder of the project, without hidden files and installed packages."""
        self._add(str(path), "code")

    def add_whole(self, path: Path) -> None:
        self._add(str(path), "whole")

    def add_checkpoint(self, path: Path) -> None:
        """With stand-ins for its neighbours, so that loaders find the same side files as they would here."""
        self.add_whole(path)
        folders = {path.parent, path.resolve().parent}
        for folder in folders:
            self._add(str(folder), "names", _BESIDE_DEPTH)
        if path.suffix == ".onnx" and path.is_file():
            # ONNX Runtime opens the files of external weights itself. The model holds their names.
            content = path.read_bytes()
            for other in (other for folder in folders for other in folder.iterdir()):
                if other.is_file() and os.fsencode(other.name) in content:
                    self.add_whole(other)

    def _add(self, path: str, how: str, depth: float = float("inf")) -> None:
        path = self._followed(path)
        if (path, how) in self._seen and how != "names":
            return
        self._seen.add((path, how))
        try:
            status = os.stat(path)
            is_folder = stat.S_ISDIR(status.st_mode)
            names = sorted(os.listdir(path)) if is_folder and depth else []
        except OSError:
            # A broken link, or what could not be read here either.
            return
        if stat.S_ISREG(status.st_mode):
            self._add_file(path, status, how)
        elif is_folder:
            self.shipment.folders.add(path)
        for name in names:
            inner = os.path.join(path, name)
            if how == "whole" or not self._is_foreign(inner, name):
                self._add(inner, how, depth - 1)

    def _is_foreign(self, path: str, name: str) -> bool:
        installed = any(os.path.exists(os.path.join(path, mark)) for mark in ("pyvenv.cfg", "conda-meta"))
        return name.startswith(".") or name in _NOT_THE_PROJECT or path in self._left_out or installed

    def _followed(self, path: str) -> str:
        """The real path. Links on the way to it are part of the shipment."""
        real = os.path.realpath(path)
        if real != path:
            for step in (Path(path), *Path(path).parents):
                if step.is_symlink() and step.exists():
                    self.shipment.links[os.path.join(os.path.realpath(step.parent), step.name)] = os.path.realpath(step)
        return real

    def _add_file(self, path: str, status: os.stat_result, how: str) -> None:
        files, at_once = self.shipment.files, self.shipment.at_once
        files[path] = stat.S_IMODE(status.st_mode)
        if len(files) > _MOST_FILES:
            folder, count = Counter(map(os.path.dirname, files)).most_common(1)[0]
            raise PolicyEvalError(
                f"the project and the checkpoints' folders hold more than {_MOST_FILES:,} files, too many to send to "
                f"Ray's workers ({count:,} are in {folder}). Move data out of them, or into a hidden folder."
            )
        if how == "names" or path in at_once or not os.access(path, os.R_OK):
            return
        if how == "whole" or _READ_NATIVELY.intersection(map(str.lower, Path(path).suffixes)):
            at_once.add(path)
        elif status.st_size <= min(_SMALL_BYTES, self._room):
            self._room -= status.st_size
            at_once.add(path)
