"""The tokens and dollars that a policy reports having spent."""

import math
import numbers
from collections import Counter
from collections.abc import Mapping

from pytest_policyeval.base.errors import PolicyEvalError, choices

_AMOUNTS = ("prompt_tokens", "completion_tokens", "cached_tokens", "dollars")

# Amounts by (model, name of the amount). The model is "" if the policy names none.
Usage = Counter[tuple[str, str]]


def read_usage(reported: object) -> Usage:
    """Check and convert what a policy's `usage()` or a server reported."""
    if not isinstance(reported, Mapping) or not set(reported) & set(_AMOUNTS):
        raise PolicyEvalError(
            f"usage must be a dict with some of {choices(_AMOUNTS)} and perhaps 'model', not {reported!r}."
        )
    usage: Usage = Counter()
    model = str(reported.get("model") or "")
    for name in _AMOUNTS:
        amount = reported.get(name)
        if amount is None:
            continue
        if not isinstance(amount, numbers.Real) or not 0 <= float(amount) < math.inf:
            raise PolicyEvalError(f"usage[{name!r}] must be a number of 0 or more, not {amount!r}.")
        usage[model, name] = float(amount)  # type: ignore[assignment]
    return usage
