"""The paths in a message, as another machine has them."""

import dataclasses
import re
from typing import Any


def moved(value: Any, old: str, new: str) -> Any:
    """A message as it would be if the folder `old` were `new`."""
    if isinstance(value, str):
        return re.sub(rf"(?<![\w./-]){re.escape(old)}(?=/|$)", lambda _: new, value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.replace(value, **moved(vars(value), old, new))
    if isinstance(value, dict):
        return {moved(key, old, new): moved(inner, old, new) for key, inner in value.items()}
    if isinstance(value, tuple):
        return getattr(type(value), "_make", tuple)(moved(inner, old, new) for inner in value)
    return value
