"""This module puts a server's metadata into one line."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from pytest_policyeval.schema.setup import ServerSetup

# Keys that match an earlier pattern come first, as they are likelier to name the checkpoint.
_NAMING_KEYS = (re.compile("checkpoint|ckpt", re.IGNORECASE), re.compile("model|policy|name|step", re.IGNORECASE))
_MAX_ENTRIES = 4
_MAX_CHARACTERS = 120


def served_phrase(server: ServerSetup) -> str:
    """Return what a server says that it serves, as the end of a sentence that starts with its address."""
    entries = sorted(_entries(server.metadata), key=lambda entry: _rank(entry[0]))
    if not entries:
        return "sent no metadata, so its checkpoint is not known"
    shown = [f"{_shorten(key)}={_shorten(str(value))}" for key, value in entries[:_MAX_ENTRIES]]
    text = f"says {', '.join(shown)}"
    if len(entries) > _MAX_ENTRIES:
        text += f", and {len(entries) - _MAX_ENTRIES:,} more in report.json"
    return text


def _entries(metadata: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in metadata.items():
        if isinstance(value, Mapping):
            yield from _entries(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _rank(key: str) -> tuple[list[bool], int]:
    return [not pattern.search(key) for pattern in _NAMING_KEYS], key.count(".")


def _shorten(text: str) -> str:
    """Cut out the middle, because paths differ at their ends."""
    if len(text) <= _MAX_CHARACTERS:
        return text
    half = _MAX_CHARACTERS // 2
    return f"{text[:half]}…{text[-half:]}"
