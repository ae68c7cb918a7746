"""This module lists the files that a Ray worker needs, and builds the worker's copy of them.

The copy keeps every absolute path, below a folder of its own, so that relative paths and links
lead where they did. A large file arrives as an empty placeholder, and is fetched when Python opens
it: a project may hold every checkpoint of every training run, and only the loaders know which of
them they read.

Ray's `runtime_env` does not do this job. It sends one folder of at most 512 MiB, all at the start,
replaces links with copies, and makes the workers of a node share one copy.
"""

import enum
import math
import os
import stat
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pytest_policyeval.base.errors import PolicyEvalError

_SMALL_FILE_BYTES = 2**20
_ALL_SMALL_FILES_BYTES = 2**28
_CHUNK_BYTES = 2**26
_MAX_FILES = 100_000
# Native code reads these without Python's `open`, so it would see only the placeholder.
_NATIVE_SUFFIXES = {
    *(".xml", ".mjcf", ".urdf", ".mjb", ".mjz"),
    *(".obj", ".stl", ".msh", ".skn", ".dae", ".ply", ".mtl"),
    *(".png", ".ktx", ".so", ".dylib"),
}
_SKIPPED_FOLDERS = ("__pycache__", "node_modules", "site-packages")
_ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")
# RL Zoo's ENV/config.yml and rsl_rl's params/agent.yaml lie this deep beside a checkpoint.
_SIDE_FILE_DEPTH = 2


@dataclass
class FileManifest:
    """A manifest lists what a worker's copy contains, by absolute paths on the sending machine.

    Attributes:
        files: The permission bits of each file.
        sent_at_start: The files whose content is sent before the worker starts.
        links: The target of each symbolic link.
        folders: The folders, including empty ones.
    """

    files: dict[str, int] = field(default_factory=dict)
    sent_at_start: set[str] = field(default_factory=set)
    links: dict[str, str] = field(default_factory=dict)
    folders: set[str] = field(default_factory=set)

    def placeholders(self) -> set[str]:
        """Return the files that stay empty until a worker asks for them."""
        return self.files.keys() - self.sent_at_start

    def create_empty_copy(self, copy: str) -> None:
        """Create the folders, the links and an empty file for each file, below the folder `copy`."""
        parents = {os.path.dirname(path) for path in [*self.files, *self.links]}
        for folder in self.folders | parents:
            os.makedirs(copy + folder, exist_ok=True)
        for path, mode in self.files.items():
            descriptor = os.open(copy + path, os.O_CREAT | os.O_WRONLY, mode | 0o600)
            os.close(descriptor)
        for path, target in self.links.items():
            os.symlink(copy + target, copy + path)


class FilePart(NamedTuple):
    """A part holds the next bytes of one file."""

    path: str
    content: bytes


# What is sent in one message: many small files, or a part of a large one.
FileChunk = list[FilePart]


def read_chunks(paths: Iterable[str]) -> Iterator[FileChunk]:
    """Yield the contents of the files, in chunks of about 64 MiB."""
    chunk: FileChunk = []
    size = 0
    for path in paths:
        for part in _read_parts(path):
            chunk.append(part)
            size += len(part.content)
            if size >= _CHUNK_BYTES:
                yield chunk
                chunk = []
                size = 0
    yield chunk


def _read_parts(path: str) -> Iterator[FilePart]:
    try:
        with open(path, "rb") as file:
            while content := file.read(_CHUNK_BYTES):
                yield FilePart(path, content)
    except OSError as error:
        raise PolicyEvalError(
            f"{path} could not be read to be sent to Ray's workers: {error.strerror}.",
        ) from None


def write_chunk(chunk: FileChunk, copy: str) -> None:
    """Append a chunk's parts to their files below the folder `copy`."""
    for part in chunk:
        with open(copy + part.path, "ab") as file:
            file.write(part.content)


class _Send(enum.Enum):
    """A value says which of the files under a path have their content sent at the start."""

    ALL = enum.auto()
    SMALL_OR_NATIVE = enum.auto()
    NONE = enum.auto()


class ManifestBuilder:
    """A builder walks files and folders, and adds them to its `manifest`.

    Args:
        excluded: Folders to skip while walking, such as the results folder.
    """

    def __init__(self, excluded: Iterable[Path]) -> None:
        self.manifest = FileManifest()
        self._excluded = {os.path.realpath(path) for path in excluded}
        self._small_bytes_left = _ALL_SMALL_FILES_BYTES
        self._visited: set[tuple[str, _Send]] = set()

    def add_code(self, path: Path) -> None:
        """Add a folder of the project, without hidden files and installed packages."""
        self._add(str(path), _Send.SMALL_OR_NATIVE)

    def add_whole(self, path: Path) -> None:
        """Add a file, or everything in a folder, to be sent at the start."""
        self._add(str(path), _Send.ALL)

    def add_checkpoint(self, path: Path) -> None:
        """Add a checkpoint, and placeholders for its neighbours, among which loaders find side files."""
        self.add_whole(path)
        folders = {path.parent, path.resolve().parent}
        for folder in folders:
            self._add(str(folder), _Send.NONE, _SIDE_FILE_DEPTH)
        if path.suffix == ".onnx" and path.is_file():
            self._add_external_weights(path, folders)

    def _add_external_weights(self, model: Path, folders: Iterable[Path]) -> None:
        """Add the files that an ONNX model names, because ONNX Runtime opens them natively."""
        content = model.read_bytes()
        for folder in folders:
            for neighbour in folder.iterdir():
                if neighbour.is_file() and os.fsencode(neighbour.name) in content:
                    self.add_whole(neighbour)

    def _add(self, path: str, send: _Send, depth: float = math.inf) -> None:
        path = self._follow_links(path)
        # A walk of limited depth cannot loop, and may go deeper on its second visit.
        if (path, send) in self._visited and send is not _Send.NONE:
            return
        self._visited.add((path, send))

        children: list[str] = []
        try:
            status = os.stat(path)
            if stat.S_ISDIR(status.st_mode) and depth > 0:
                children = sorted(os.listdir(path))
        except OSError:
            # This is a broken link, or something that a serial run could not read either.
            return

        if stat.S_ISREG(status.st_mode):
            self._add_file(path, status, send)
        elif stat.S_ISDIR(status.st_mode):
            self.manifest.folders.add(path)
        for name in children:
            child = os.path.join(path, name)
            if send is _Send.ALL or not self._is_skipped(child):
                self._add(child, send, depth - 1)

    def _is_skipped(self, path: str) -> bool:
        name = os.path.basename(path)
        if name.startswith(".") or name in _SKIPPED_FOLDERS or path in self._excluded:
            return True
        return any(os.path.exists(os.path.join(path, marker)) for marker in _ENVIRONMENT_MARKERS)

    def _follow_links(self, path: str) -> str:
        """Return the real path, and add the links on the way to it to the manifest."""
        real_path = os.path.realpath(path)
        if real_path == path:
            return path
        for step in (Path(path), *Path(path).parents):
            if step.is_symlink() and step.exists():
                link = os.path.join(os.path.realpath(step.parent), step.name)
                self.manifest.links[link] = os.path.realpath(step)
        return real_path

    def _add_file(self, path: str, status: os.stat_result, send: _Send) -> None:
        self.manifest.files[path] = stat.S_IMODE(status.st_mode)
        self._check_file_count()

        sent_at_start = self.manifest.sent_at_start
        if send is _Send.NONE or path in sent_at_start or not os.access(path, os.R_OK):
            return
        if send is _Send.ALL or _is_read_natively(path):
            sent_at_start.add(path)
        elif status.st_size <= min(_SMALL_FILE_BYTES, self._small_bytes_left):
            self._small_bytes_left -= status.st_size
            sent_at_start.add(path)

    def _check_file_count(self) -> None:
        if len(self.manifest.files) <= _MAX_FILES:
            return
        files_by_folder = Counter(os.path.dirname(path) for path in self.manifest.files)
        folder, count = files_by_folder.most_common(1)[0]
        raise PolicyEvalError(
            f"the project and the checkpoints' folders hold more than {_MAX_FILES:,} files, too "
            f"many to send to Ray's workers ({count:,} are in {folder}). Move data out of them, "
            "or into a hidden folder."
        )


def _is_read_natively(path: str) -> bool:
    return any(suffix.lower() in _NATIVE_SUFFIXES for suffix in Path(path).suffixes)
