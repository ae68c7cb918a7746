"""Files that appear whole or not at all."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# Even at four bytes a character, a draft's name stays within the 255 that file systems allow.
_NAME_KEPT = 48


@contextmanager
def replacing(path: Path, *, sole_writer: bool = False, durable: bool = True) -> Iterator[Path]:
    """Gives a draft to write, which takes the place of `path` if the block ends well.

    A draft that a kill leaves is hidden and ends in `.draft`, so nothing reads it. A `sole_writer` always uses one
    name, and so clears it next time. `durable` waits for the disk, so that a power cut leaves no half file either.
    """
    token = uuid.uuid5(uuid.NAMESPACE_URL, ascii(path.name)) if sole_writer else uuid.uuid4()
    draft = path.with_name(f".{path.name[:_NAME_KEPT]}.{token.hex}.draft")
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
