"""Reading what a server says about itself, and telling whether two servers serve the same checkpoint."""

import hashlib
import json
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

# Top-level keys that describe the process or the connection, in which replicas of one checkpoint may differ.
_ABOUT_THE_PROCESS = re.compile(
    r"((server|num|n)_)?"
    r"(host|hostname|node|ip|port|address|pid|process|device|gpu|rank|replica|worker|instance"
    r"|session|connection|client|request|uptime|time|timestamp|start_time|started)"
    r"(s|_id|_name|_index|_count|_at|_s|_seconds)?",
    re.IGNORECASE,
)
# Reports get posted on pull requests.
_SECRET = re.compile(
    r".*(api[_-]?key|access[_-]?key|private[_-]?key|secret|passw|credential|authorization).*|.*token",
    re.IGNORECASE,
)
_MAX_DEPTH = 16
_MAX_ITEMS = 256
_MAX_CHARACTERS = 2_000


def as_json(metadata: object) -> dict[str, Any]:
    """Return metadata as a JSON object. A long value is replaced by its hash, and a secret is hidden."""
    if metadata is None:
        return {}
    if not isinstance(metadata, Mapping):
        metadata = {"value": metadata}
    return _plain_dict(metadata, _MAX_DEPTH)


def served_sha256(metadata: Mapping[str, Any]) -> str:
    """Hash the part of the metadata that may describe the checkpoint."""
    return _sha256(about_the_checkpoint(metadata))


def first_difference(first: Mapping[str, Any], second: Mapping[str, Any]) -> str | None:
    """Describe a difference that may mean another checkpoint, or return None if there is none."""
    first, second = about_the_checkpoint(first), about_the_checkpoint(second)
    for key in {**first, **second}:
        if first.get(key) != second.get(key):
            return f"{key!r} is {first.get(key)!r:.200} and {second.get(key)!r:.200}"
    return None


def about_the_checkpoint(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return the metadata without the keys that describe the process."""
    return {key: value for key, value in metadata.items() if not _ABOUT_THE_PROCESS.fullmatch(key)}


def _plain_dict(mapping: Mapping[Any, Any], depth: int) -> dict[str, Any]:
    plain = {}
    for key, value in mapping.items():
        name = str(_plain(key, 0))
        if isinstance(value, str | bytes | list | Mapping) and _SECRET.fullmatch(name):
            value = "(hidden)"
        plain[name] = _plain(value, depth - 1)
    return plain


def _plain(value: Any, depth: int) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, Mapping | list):
        return _plain_container(value, depth)
    text = str(value)
    if len(text) > _MAX_CHARACTERS:
        return f"({len(text):,} characters, sha256 {_sha256(text)[:12]})"
    return text


def _plain_container(container: Mapping[Any, Any] | list[Any], depth: int) -> Any:
    if depth <= 0:
        return "(nested too deeply)"
    plain: Any
    if isinstance(container, Mapping):
        plain = _plain_dict(container, depth)
    else:
        plain = [_plain(item, depth - 1) for item in container]
    if len(plain) > _MAX_ITEMS:
        return f"({len(plain):,} items, sha256 {_sha256(plain)[:12]})"
    return plain


def _sha256(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
