"""This module stores each batch in one file: a line with the format and a checksum, then JSON.

Reading an entry runs no code.
"""

import hashlib
import json
import os
import uuid
from array import array
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from pytest_policyeval.base.atomic_write import replacing
from pytest_policyeval.schema.diagnostics import BatchDiagnostics, Quantity
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.schema.setup import Notice
from pytest_policyeval.schema.spot_checks import SpotCheck

_FORMAT = b"policyeval-cache 1"


@dataclass(frozen=True)
class CacheEntry:
    """An entry is a finished batch, with the inputs that were read while it ran."""

    rows: list[EpisodeResult]
    diagnostics: BatchDiagnostics
    # The files and environment variables that were read, and one hash of all their contents.
    files: list[str]
    variables: list[str]
    inputs: str


def read_entry(folder: Path, key: str) -> CacheEntry | None:
    """Return the entry that was written under this key, or None if it is missing or damaged."""
    try:
        body = _checked_body(folder / f"{key}.entry")
        if body is None:
            return None
        stored = json.loads(body)
        if stored["key"] != key:
            return None
        files = list(stored["files"])
        variables = list(stored["variables"])
        if not all(type(name) is str for name in files + variables):
            return None
        rows = [EpisodeResult(**_with_tuples(row)) for row in stored["rows"]]
        return CacheEntry(rows, _stored_diagnostics(stored, len(rows)), files, variables, stored["inputs"])
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return None


def _checked_body(path: Path) -> bytes | None:
    """Return the JSON of an entry's file, or None unless its format and its checksum are right."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        header = file.readline(256)
        if not header.startswith(_FORMAT):
            return None
        body = file.read()
    if header != _header(body):
        return None
    return body


def _stored_diagnostics(stored: dict[str, Any], episodes: int) -> BatchDiagnostics:
    return BatchDiagnostics(
        starts={Quantity(name, unit): array("f", values) for name, unit, values in stored["starts"]},
        constants=dict(stored["constants"]),
        wall_s=0.0,
        latencies=array("f"),
        usage={},
        cached=True,
        episodes=episodes,
        notices=tuple(Notice(kind, text) for kind, text in stored.get("notices", ())),
        spot_checks=tuple(SpotCheck(*check) for check in stored.get("spot_checks", ())),
        metered=bool(stored.get("metered")),
        reads_numbers=bool(stored.get("reads_numbers")),
        start_sums={name: array("f", values) for name, values in stored.get("start_sums", ())},
    )


def mark_used(folder: Path, key: str) -> None:
    """Update an entry's modification time, so that unused entries can be pruned by their age."""
    with suppress(OSError):
        os.utime(folder / f"{key}.entry")


def read_generation(folder: Path, side: str) -> str:
    """Return the part of a side's keys that `drop_entries` changes. It starts out empty."""
    path = folder / f"{side}.dropped"
    with suppress(OSError):
        generation = path.read_bytes().hex()
        # Pruning by age must not bring the dropped entries back.
        os.utime(path)
        return generation
    return ""


def drop_entries(folder: Path, side: str) -> None:
    """Invalidate all of a side's entries, including those that this run does not ask for."""
    with suppress(OSError), replacing(folder / f"{side}.dropped") as draft:
        draft.write_text(uuid.uuid4().hex)


def write_entry(folder: Path, key: str, entry: CacheEntry) -> None:
    """Store an entry. Timings and usage are left out: they belong to the run that paid for them."""
    stored = {
        "key": key,
        "files": entry.files,
        "variables": entry.variables,
        "inputs": entry.inputs,
        "rows": [{field.name: getattr(row, field.name) for field in fields(EpisodeResult)} for row in entry.rows],
        "starts": [(*quantity, list(values)) for quantity, values in entry.diagnostics.starts.items()],
        "constants": entry.diagnostics.constants,
        "notices": [(notice.kind, notice.text) for notice in entry.diagnostics.notices],
        "spot_checks": entry.diagnostics.spot_checks,
        "metered": entry.diagnostics.metered,
        "reads_numbers": entry.diagnostics.reads_numbers,
        "start_sums": [(name, list(values)) for name, values in entry.diagnostics.start_sums.items()],
    }
    body = json.dumps(stored, separators=(",", ":"), default=_plain_number).encode()
    with suppress(FileExistsError):
        folder.mkdir(parents=True)
        (folder / ".gitignore").write_text("*\n")
    # A file that a power cut leaves half written fails its checksum, so there is no need to wait for the disk.
    with replacing(folder / f"{key}.entry", durable=False) as draft:
        draft.write_bytes(_header(body) + body)


def _header(body: bytes) -> bytes:
    return b"%s %s\n" % (_FORMAT, hashlib.sha256(body).hexdigest().encode())


def _plain_number(value: object) -> object:
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"a {type(value).__name__} cannot be stored")


def _with_tuples(value: Any) -> Any:
    """Turn JSON's lists back into the tuples that a row holds."""
    if isinstance(value, dict):
        return {name: _with_tuples(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return tuple(map(_with_tuples, value))
    return value
