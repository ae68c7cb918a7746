"""The package's limits, and the checks on values that users type.

Each check takes a value and the name by which the user knows it. It returns the value, or
raises `PolicyEvalError`.
"""

import math
import numbers
from typing import TypeGuard

from .errors import PolicyEvalError

# This is also the distance between two values of --policy-seed, so their episodes never overlap.
MAX_EPISODES = 10_000_000
# The most episodes in which a search looks.
MAX_BUDGET = 1_000_000
MAX_BATCH = 65_536
MAX_STEPS = 1_000_000
MAX_STEPS_WITHOUT_LIMIT = 100_000
MAX_CHECKS = 1_000
# Each name is a column of episodes.csv.
MAX_NAMES = 10_000
MAX_PIXELS_ACROSS = 4_096
MAX_TRACE_BYTES = 2 * 2**30
# This is the unpacked size. The largest robot policies of today take a tenth of it.
MAX_ARCHIVE_BYTES = 256 * 2**30
MAX_RECORDED = 10_000
MAX_THREADS = 1_024
MAX_SEED = 2**32 - 1
ACTION_MODES = ("deterministic", "sampled")
ENGINES = ("cpu", "warp")


def is_number(value: object) -> TypeGuard[float]:
    """Return whether a value is a real number. True and False do not count."""
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def whole_number(value: object, name: str, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        raise PolicyEvalError(f"{name} must be a whole number from {low:,} to {high:,}, not {value!r}.")
    return int(value)


def seconds(value: object, name: str) -> float:
    if not is_number(value) or not 0 < float(value) < math.inf:
        raise PolicyEvalError(f"{name} must be a number of seconds above 0, not {value!r}.")
    return float(value)


def fraction(value: object, name: str) -> float:
    if not is_number(value) or not 0 <= float(value) <= 1:
        raise PolicyEvalError(f"{name} must be a rate from 0 to 1, such as 0.9 for 90%, not {value!r}.")
    return float(value)


def action_mode(value: str, name: str) -> str:
    if value not in ACTION_MODES:
        raise PolicyEvalError(f"{name} must be deterministic or sampled, not {value!r}.")
    return value


def engine_name(value: str, name: str) -> str:
    if value not in ENGINES:
        raise PolicyEvalError(f"{name} must be cpu or warp, not {value!r}.")
    return value


def on_off_or_auto(value: object, name: str) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if value not in ("on", "off", "auto"):
        raise PolicyEvalError(f"{name} must be auto, on or off, not {value!r}.")
    return str(value)


def seeding(value: object, name: str) -> str:
    if value not in ("shared", "independent"):
        raise PolicyEvalError(
            f'{name} must be "shared" or "independent", not {value!r}. To run other episodes, choose another seed.'
        )
    return str(value)


def switch(value: object, name: str) -> bool:
    if not isinstance(value, bool):
        raise PolicyEvalError(f"{name} must be True or False, not {value!r}.")
    return value


def on_or_off(value: object, name: str) -> bool:
    if isinstance(value, bool):
        return value
    if value not in ("on", "off"):
        raise PolicyEvalError(f"{name} must be on or off, not {value!r}.")
    return value == "on"
