"""Writing a file so that it appears whole or not at all."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# Even at four bytes a character, a draft's name stays within the 255 that file systems allow.
_MAX_NAME_LENGTH = 48


@contextmanager
def replacing(path: Path, *, sole_writer: bool = False, durable: bool = True) -> Iterator[Path]:
    """Yield the path of a draft, which replaces `path` if the block raises nothing.

    If the process is killed, the draft that remains is hidden and ends in `.draft`, so nothing
    reads it.

    Args:
        path: The file to write.
        sole_writer: Whether no other process writes this file. The draft then always has the
            same name, so the next write clears a leftover one.
        durable: Whether to wait for the disk, so that a power cut leaves no partial file either.
    """
    if sole_writer:
        token = uuid.uuid5(uuid.NAMESPACE_URL, ascii(path.name))
    else:
        token = uuid.uuid4()
    draft = path.with_name(f".{path.name[:_MAX_NAME_LENGTH]}.{token.hex}.draft")
    try:
        draft.unlink(missing_ok=True)
        yield draft
        if durable:
            with open(draft, "r+b") as file:
                os.fsync(file.fileno())
        # There may be no earlier file, or no permissions on this file system.
        with suppress(OSError):
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()
