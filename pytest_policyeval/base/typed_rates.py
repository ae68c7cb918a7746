"""Rates as users type them."""

import re
from decimal import Decimal

from .errors import PolicyEvalError

DECIMAL = r"(?:\d+\.?\d*|\.\d+)"


def parse_rate(text: str, name: str) -> float:
    """Parse a rate such as 0.9 or 90%. `name` is the flag or the setting, for the error."""
    problem = PolicyEvalError(f"{name} must be a rate from 0 to 1, written as 0.9 or 90%, not {text!r}.")
    match = re.fullmatch(rf"({DECIMAL}) ?(%?)", text.strip(), re.ASCII)
    if match is None:
        raise problem
    digits, percent = match.groups()
    if percent:
        # In binary, 57 / 100 and 0.57 are the same number but 8.7 / 100 and 0.087 are not.
        digits += "e-2"
    rate = Decimal(digits)
    if rate > 1:
        raise problem
    return float(rate)


def parse_tolerance(text: str, name: str) -> float:
    """Parse a rate that is neither 0 nor 1."""
    if (rate := parse_rate(text, name)) in (0, 1):
        raise PolicyEvalError(f"{name} must be above 0 and below 1, such as 0.05 or 5% for 5 points, not {text!r}.")
    return rate
