"""Finds wrappers of a vector environment that keep observation statistics."""

from collections.abc import Mapping
from typing import Any

from pytest_policyeval.base.errors import PolicyEvalError


def _own_attributes(env: Any) -> Mapping[str, Any]:
    """Return a layer's own attributes.

    A wrapper's `getattr` would also find those of the layers inside.
    """
    return getattr(env, "__dict__", {})


def _inner_env(env: Any) -> Any:
    attributes = _own_attributes(env)
    return attributes.get("venv", attributes.get("env"))


def _has_statistics(env: Any) -> bool:
    attributes = _own_attributes(env)
    return "obs_mean" in attributes or "obs_rms" in attributes


def has_normalising_wrapper(env: Any) -> bool:
    """Return whether one of the environment's wrappers keeps observation statistics."""
    inner = _inner_env(env)
    if inner is None:
        return False
    return _has_statistics(env) or has_normalising_wrapper(inner)


def refuse_learning_statistics(env: Any) -> None:
    """Raise if one of the environment's wrappers is still updating its observation statistics."""
    while env is not None:
        for attribute in ("training", "_update_running_mean"):
            if _has_statistics(env) and _own_attributes(env).get(attribute):
                raise PolicyEvalError(
                    f"{type(env).__name__} is still updating its observation statistics, so the policy "
                    "would not see what it was trained on. Load the statistics from training, and set "
                    f"its {attribute.removeprefix('_')} to False."
                )
        env = _inner_env(env)
