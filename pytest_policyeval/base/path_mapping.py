"""This module rewrites the paths in a message for a machine that has the project in another folder."""

import dataclasses
import re
from typing import Any


def moved(value: Any, old: str, new: str) -> Any:
    """Return a copy of a value in which paths under one folder are under another.

    Args:
        value: A string, or dataclasses, dicts and tuples that hold strings. Anything else,
            including a list, is returned as it is.
        old: The folder to replace.
        new: The folder to put in its place.
    """
    if isinstance(value, str):
        # The folder must be a whole path, or the start of one: /a is not in /ab or in /x/a.
        pattern = rf"(?<![\w./-]){re.escape(old)}(?=/|$)"
        # A function keeps backslashes in `new` from being read as escapes.
        return re.sub(pattern, lambda match: new, value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.replace(value, **moved(vars(value), old, new))
    if isinstance(value, dict):
        return {moved(key, old, new): moved(item, old, new) for key, item in value.items()}
    if isinstance(value, tuple):
        items = [moved(item, old, new) for item in value]
        # A named tuple keeps its class.
        if hasattr(value, "_make"):
            return value._make(items)
        return tuple(items)
    return value
