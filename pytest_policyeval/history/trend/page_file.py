"""This module writes the page's file, and replaces nothing but an earlier such page."""

import os
from pathlib import Path

from pytest_policyeval.base.atomic_write import replacing
from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.reports.write import REPORT, REPORTS

# A run's own report.html says only "policyeval", so neither is taken for the other.
GENERATOR = "policyeval history"
_SIGNATURE = f'<meta name="generator" content="{GENERATOR}">'.encode()
_SIGNATURE_BYTES = 512


def write_page(path: Path, html: str) -> None:
    """Write the page whole or not at all.

    Raises:
        PolicyEvalError: The path belongs to another file, or cannot be written.
    """
    # A link stays a link.
    target = Path(os.path.realpath(path))
    try:
        if any(target.name == report.file_name for report in REPORTS) and target.with_name(REPORT).exists():
            raise PolicyEvalError(f"--html names {path}, which belongs to the run in that folder. Choose another name.")
        if target.exists() and not _is_ours(target):
            raise PolicyEvalError(f"--html would replace {path}, which --html did not write. Choose another name.")
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing(target) as draft:
            draft.write_text(html, encoding="utf-8")
    except OSError as error:
        raise PolicyEvalError(f"{path} cannot be written: {error.strerror}. Choose another --html.") from None


def _is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _SIGNATURE in file.read(_SIGNATURE_BYTES)
