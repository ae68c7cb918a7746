"""Finds wrappers of a vector environment that keep observation statistics."""

from collections.abc import Mapping
from typing import Any

from pytest_policyeval.base.errors import PolicyEvalError


def _own_attributes(env: Any) -> Mapping[str, Any]:
    """Return a layer's own attributes.

    A wrapper's `getattr` would also find those of the layers inside.
    """
    return getattr(env, "__dict__", {})


def _layers(env: Any) -> list[Any]:
    """Return the wrappers, the outermost first, and then the environment. They need not have Gymnasium's methods."""
    layers: list[Any] = []
    # A simulator that an environment holds as `env` may point back at it.
    while env is not None and not any(env is layer for layer in layers):
        layers.append(env)
        attributes = _own_attributes(env)
        env = attributes.get("venv", attributes.get("env"))
    return layers


def _has_statistics(env: Any) -> bool:
    attributes = _own_attributes(env)
    return "obs_mean" in attributes or "obs_rms" in attributes


def has_normalising_wrapper(env: Any) -> bool:
    """Return whether one of the environment's wrappers keeps observation statistics."""
    wrappers = _layers(env)[:-1]
    return any(map(_has_statistics, wrappers))


def refuse_learning_statistics(env: Any) -> None:
    """Raise if one of the environment's wrappers is still updating its observation statistics."""
    for layer in filter(_has_statistics, _layers(env)):
        for attribute in ("training", "_update_running_mean"):
            if _own_attributes(layer).get(attribute):
                raise PolicyEvalError(
                    f"{type(layer).__name__} is still updating its observation statistics, so the policy "
                    "would not see what it was trained on. Load the statistics from training, and set "
                    f"its {attribute.removeprefix('_')} to False."
                )
