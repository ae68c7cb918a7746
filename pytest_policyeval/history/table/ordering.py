"""This module gives the sort keys of names, tags and runs."""

import math
import re
from datetime import UTC, datetime

from pytest_policyeval.history.read_report import Side

_NaturalKey = tuple[bool, list[str]]
_EARLIEST = datetime.min.replace(tzinfo=UTC)


def natural_order(value: object) -> _NaturalKey:
    """Return a sort key that puts step_9 before step_10, and absent values last."""
    parts = re.split(r"(\d+)", str(value))
    # The numbers are at the odd indices.
    parts[1::2] = [digits.zfill(30) for digits in parts[1::2]]
    return value is None, parts


def tag_order(value: object) -> tuple[float, _NaturalKey]:
    """Return a sort key that puts numbers first and by value, so that 3e-4 is before 0.25, and that before 0.5."""
    try:
        amount = float(str(value))
    except ValueError:
        amount = math.inf
    if math.isnan(amount):
        amount = math.inf
    return amount, natural_order(value)


def time_order(side: Side) -> tuple[datetime, _NaturalKey]:
    """Return a sort key for a side's run. Runs with no time are from the first release, so they come first."""
    return side.run.time or _EARLIEST, natural_order(side.folder)
