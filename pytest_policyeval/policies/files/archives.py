"""Opening zip archives, whose size is checked before anything is unpacked."""

import zipfile
from pathlib import Path
from typing import IO

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.base.validation import MAX_ARCHIVE_BYTES

ZIP_MAGIC = b"PK\x03\x04"


def open_archive(file: Path | IO[bytes]) -> zipfile.ZipFile:
    """Open a zip archive, unless it is damaged or would unpack to too many bytes."""
    try:
        archive = zipfile.ZipFile(file)
    except zipfile.BadZipFile:
        raise PolicyEvalError("it is a zip archive that was cut off or damaged. Save or copy it again.") from None
    # The stated sizes are safe to use: neither zipfile nor torch unpacks more than a member states.
    size = sum(entry.file_size for entry in archive.infolist())
    if size > MAX_ARCHIVE_BYTES:
        archive.close()
        raise PolicyEvalError(
            f"it unpacks to {size / 2**30:,.0f} GiB; the most is {MAX_ARCHIVE_BYTES >> 30} GiB. "
            "Save the policy's weights alone."
        )
    return archive


def check_archive(path: Path) -> None:
    """Verify an archive's checksums. Torch does not, so it would load a damaged tensor as other weights."""
    with open_archive(path) as archive:
        # Torch writes zeros when it is told not to compute checksums.
        if not any(entry.CRC for entry in archive.infolist()):
            return
        damaged = archive.testzip()
    if damaged is not None:
        raise PolicyEvalError(f"it is damaged: {damaged} does not match its checksum. Save or copy it again.")
