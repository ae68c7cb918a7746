"""Calls to an environment's `reset` and `step` that refuse a result unlike Gymnasium's."""

import re
import traceback
from collections.abc import Mapping
from typing import Any

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.base.formatting import counted

_RESET_MUST = "the environment's reset() must return (observation, info), as Gymnasium's do"
_RESET_CURE = "If it has no info, return observation, {}."
_STEP_MUST = "the environment's step() must return five values, (observation, reward, terminated, truncated, info)"
_FOUR_CURE = "The old gym and Stable-Baselines3's VecEnv return four: split done into terminated and truncated."
_SIX_CURE = "Safety-Gymnasium returns six: move the cost into info."
_UNPACKING = re.compile(r"(not enough|too many) values to unpack \(expected (\d+)")


def checked_reset(env: Any, seed: int) -> Any:
    """Reset the environment, and return its observation and info."""
    try:
        result = env.reset(seed=seed)
    except ValueError as error:
        if _failed_to_unpack(error, "reset", 2):
            raise PolicyEvalError(f"{_RESET_MUST}, but a wrapper found {error}. {_RESET_CURE}") from error
        raise
    if not is_reset_result(result):
        raise PolicyEvalError(f"{_RESET_MUST}, but it returned {_described(result)}. {_RESET_CURE}")
    return result


def is_reset_result(result: object) -> bool:
    """Return whether `result` is an observation and an info."""
    return isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)


def checked_step(env: Any, action: Any) -> Any:
    """Step the environment, and return its five values."""
    try:
        result = env.step(action)
    except ValueError as error:
        if _failed_to_unpack(error, "step", 5):
            raise PolicyEvalError(f"{_STEP_MUST}, but a wrapper found {error}. {_FOUR_CURE} {_SIX_CURE}") from error
        raise
    # This runs at every step of every environment, so the usual case is tested first and cheaply.
    if type(result) is tuple and len(result) == 5 and type(result[4]) is dict:
        return result
    if not isinstance(result, tuple | list):
        raise PolicyEvalError(f"{_STEP_MUST}, but it returned {_described(result)}. Return all five.")
    if len(result) != 5:
        cure = {4: _FOUR_CURE, 6: _SIX_CURE}.get(len(result), "Wrap it so that it returns those.")
        raise PolicyEvalError(f"{_STEP_MUST}, but it returned {_described(result)}. {cure}")
    if not isinstance(result[4], Mapping):
        raise PolicyEvalError(
            f"{_STEP_MUST}, but its info is {_described(result[4])}. Return a dict, even an empty one."
        )
    return result


def checked_step_tensor(env: Any, action: Any) -> Any:
    """Call the environment's `step_tensor`, and return its five values."""
    result = env.step_tensor(action)
    if not isinstance(result, tuple) or len(result) != 5:
        raise PolicyEvalError(
            "the environment's step_tensor() must return five values, (observation, g, dones, timeouts, l), but it "
            f"returned {_described(result)}. If it has no target, return None for l."
        )
    return result


def _failed_to_unpack(error: ValueError, method: str, count: int) -> bool:
    """Return whether a wrapper raised `error` as it unpacked `count` values from the environment inside it."""
    match = _UNPACKING.match(str(error))
    if match is None or int(match[2]) != count:
        return False
    frame, _ = list(traceback.walk_tb(error.__traceback__))[-1]
    # A wrapper's step() calls the step() inside it, and a vector environment's calls that of each
    # of its rows.
    return frame.f_code.co_name == method and method in frame.f_code.co_names


def _described(result: object) -> str:
    if result is None:
        return "None"
    if isinstance(result, tuple | list):
        return counted(len(result), "value")
    return f"one {type(result).__name__}"
