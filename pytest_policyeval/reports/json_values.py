"""This module gives numbers the form that they have in JSON."""

import math
from dataclasses import asdict
from typing import Any

from pytest_policyeval.results.result import Rate


def nan_to_none(value: Any) -> Any:
    """Return the value, or None for a NaN, such as an interval's end after an early stop."""
    if isinstance(value, float) and math.isnan(value):
        return None
    return value


def rate_json(rate: Rate | None) -> dict[str, Any] | None:
    """Return a rate as a JSON object, in which an unknown number is null."""
    if rate is None:
        return None
    return {key: nan_to_none(value) for key, value in asdict(rate).items()}
