"""One file for each batch: a line with the format and a checksum, then JSON. Reading one runs no code."""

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
    rows: list[EpisodeResult]
    diagnostics: BatchDiagnostics
    # What was read as the batch was made, and one hash of what all of it held.
    files: list[str]
    variables: list[str]
    inputs: str


def read_entry(folder: Path, key: str) -> CacheEntry | None:
    """None for anything but a whole entry that was written under this key."""
    path = folder / f"{key}.entry"
    try:
        if not path.is_file():
            return None
        with path.open("rb") as file:
            header = file.readline(256)
            if not header.startswith(_FORMAT) or header != _header(body := file.read()):
                return None
        stored = json.loads(body)
        if stored["key"] != key or not all(type(name) is str for name in (*stored["files"], *stored["variables"])):
            return None
        rows = [EpisodeResult(**_restored(row)) for row in stored["rows"]]
        starts = {Quantity(name, unit): array("f", values) for name, unit, values in stored["starts"]}
        diagnostics = BatchDiagnostics(
            starts, dict(stored["constants"]), 0.0, array("f"), {}, cached=True, episodes=len(rows)
        )
        diagnostics = diagnostics._replace(
            notices=tuple(Notice(kind, text) for kind, text in stored.get("notices", ()))
        )
        checks = tuple(SpotCheck(*check) for check in stored.get("spot_checks", ()))
        diagnostics = diagnostics._replace(spot_checks=checks, metered=bool(stored.get("metered")))
        return CacheEntry(rows, diagnostics, list(stored["files"]), list(stored["variables"]), stored["inputs"])
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return None


def mark_used(folder: Path, key: str) -> None:
    """So that old entries can be pruned by their age."""
    with suppress(OSError):
        os.utime(folder / f"{key}.entry")


def read_generation(folder: Path, side: str) -> str:
    """Return a part of the keys of one side's entries. It is empty until they are dropped."""
    path = folder / f"{side}.dropped"
    with suppress(OSError):
        generation = path.read_bytes().hex()
        # Pruning by age must not bring the dropped entries back.
        os.utime(path)
        return generation
    return ""


def drop_entries(folder: Path, side: str) -> None:
    """Put all of a side's entries out of reach, also those that this run does not ask for."""
    with suppress(OSError), replacing(folder / f"{side}.dropped") as draft:
        draft.write_text(uuid.uuid4().hex)


def write_entry(folder: Path, key: str, entry: CacheEntry) -> None:
    """Timings and usage are left out: they belong to the run that paid for them."""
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
    }
    body = json.dumps(stored, separators=(",", ":"), default=_plain).encode()
    with suppress(FileExistsError):
        folder.mkdir(parents=True)
        (folder / ".gitignore").write_text("*\n")
    # A file that a power cut leaves half written fails its checksum, so there is no need to wait for the disk.
    with replacing(folder / f"{key}.entry", durable=False) as draft:
        draft.write_bytes(_header(body) + body)


def _header(body: bytes) -> bytes:
    return b"%s %s\n" % (_FORMAT, hashlib.sha256(body).hexdigest().encode())


def _plain(value: object) -> object:
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"a {type(value).__name__} cannot be stored")


def _restored(value: Any) -> Any:
    """A row's sequences are tuples."""
    if isinstance(value, dict):
        return {name: _restored(inner) for name, inner in value.items()}
    return tuple(map(_restored, value)) if isinstance(value, list) else value
