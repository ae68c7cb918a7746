"""This module reads the user's table of token prices."""

import json
import math
from collections.abc import Mapping
from pathlib import Path

from pytest_policyeval.base.errors import PolicyEvalError

# Model -> "prompt", "completion" and perhaps "cached" -> dollars for a million tokens.
Prices = Mapping[str, Mapping[str, float]]

_FORM = 'Write {"MODEL": {"prompt": 3.0, "completion": 15.0, "cached": 0.3}}, in dollars for a million tokens.'


def read_prices(path: Path) -> Prices:
    """Read and check a JSON price table."""
    try:
        table = json.loads(path.read_bytes(), parse_int=float)
    except (OSError, ValueError, RecursionError) as error:
        raise PolicyEvalError(f"the price table {path} cannot be read ({error}). {_FORM}") from None
    if not isinstance(table, dict):
        raise PolicyEvalError(f"the price table {path} is not a JSON object. {_FORM}")
    for model, price in table.items():
        if not _is_price(price):
            raise PolicyEvalError(f"the price table {path} has {price!r} for {model!r}. {_FORM}")
    return table


def _is_price(price: object) -> bool:
    if not isinstance(price, dict):
        return False
    if set(price) - {"cached"} != {"prompt", "completion"}:
        return False
    return all(type(value) is float and 0 <= value < math.inf for value in price.values())
