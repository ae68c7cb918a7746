"""Telling what kind of file a checkpoint is, without loading it."""

from functools import cached_property
from pathlib import Path

from .archives import ZIP_MAGIC, open_archive

GIT_LFS_MAGIC = b"version https://git-lfs"
# The first pickle in a file from before torch 1.6 holds this number.
_LEGACY_TORCH_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


class FileProbe:
    """A file's first bytes and its archive's table of contents, each read once on first use.

    Args:
        path: A file or a folder.
    """

    def __init__(self, path: Path) -> None:
        self._path = path

    @cached_property
    def head(self) -> bytes:
        """The first 512 bytes. A folder has none."""
        if self._path.is_dir():
            return b""
        with self._path.open("rb") as file:
            return file.read(512)

    @cached_property
    def members(self) -> frozenset[str]:
        """The names in a zip archive. Any other file has none."""
        if not self.head.startswith(ZIP_MAGIC):
            return frozenset()
        with open_archive(self._path) as archive:
            return frozenset(archive.namelist())

    def has_torch_member(self, name: str) -> bool:
        """Tell whether a torch archive holds `name`. Torch puts all members in one folder of any name."""
        return any(member.partition("/")[2] == name for member in self.members)

    def is_safetensors(self) -> bool:
        """Tell whether the file starts with an 8-byte length and then a JSON header."""
        return self.head[8:9] == b"{" and self.head[5:8] == b"\0\0\0"

    def is_torch_save(self) -> bool:
        """Tell whether `torch.save` wrote the file, in its zip format or the older one."""
        return self.has_torch_member("data.pkl") or _LEGACY_TORCH_MAGIC in self.head[:32]
