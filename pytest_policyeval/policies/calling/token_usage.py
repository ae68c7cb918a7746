"""What a policy says that it has used."""

import math
import numbers
from collections import Counter
from collections.abc import Mapping

from pytest_policyeval.base.errors import PolicyEvalError, choices

_AMOUNTS = ("prompt_tokens", "completion_tokens", "cached_tokens", "dollars")

# (model, amount's name) -> amount. The model is "" where the policy names none.
Usage = Counter[tuple[str, str]]


def read_usage(reported: object) -> Usage:
    if not isinstance(reported, Mapping) or not set(reported) & set(_AMOUNTS):
        raise PolicyEvalError(
            f"usage must be a dict with some of {choices(_AMOUNTS)} and perhaps 'model', not {reported!r}."
        )
    usage: Usage = Counter()
    for name in _AMOUNTS:
        if (amount := reported.get(name)) is not None:
            if not isinstance(amount, numbers.Real) or not 0 <= float(amount) < math.inf:
                raise PolicyEvalError(f"usage[{name!r}] must be a number of 0 or more, not {amount!r}.")
            usage[str(reported.get("model") or ""), name] = float(amount)  # type: ignore[assignment]
    return usage
