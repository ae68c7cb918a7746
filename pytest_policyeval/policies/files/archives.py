"""Zip archives, whose size is checked before anything in them is unpacked."""

import zipfile
from pathlib import Path
from typing import IO

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.base.validation import MAX_ARCHIVE_BYTES

ZIP_MAGIC = b"PK\x03\x04"


def open_archive(file: Path | IO[bytes]) -> zipfile.ZipFile:
    """The stated sizes can be believed: neither zipfile nor torch unpacks more of a member than it states."""
    try:
        archive = zipfile.ZipFile(file)
    except zipfile.BadZipFile:
        raise PolicyEvalError("it is a zip archive that was cut off or damaged. Save or copy it again.") from None
    if (size := sum(entry.file_size for entry in archive.infolist())) > MAX_ARCHIVE_BYTES:
        archive.close()
        raise PolicyEvalError(
            f"it unpacks to {size / 2**30:,.0f} GiB; the most is {MAX_ARCHIVE_BYTES >> 30} GiB. "
            "Save the policy's weights alone."
        )
    return archive
