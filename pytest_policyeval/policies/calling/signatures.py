"""Seeing through the wrappers around a callable, and reading its parameters."""

import functools
import inspect
from typing import Any

import torch

_PARALLEL = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)


def layers_of(policy: Any) -> list[Any]:
    """Return a callable and all that it passes its calls on to, the outermost first."""
    layers = [policy]
    while True:
        inner = _wrapped_by(layers[-1])
        if inner is None or any(inner is layer for layer in layers):
            return layers
        layers.append(inner)


def parameters_of(function: Any) -> dict[str, inspect.Parameter]:
    """Return the parameters of a function or a TorchScript method, or none if they are unreadable."""
    if isinstance(function, torch.ScriptMethod):
        parameters = {}
        for argument in function.schema.arguments[1:]:
            parameter = inspect.Parameter(argument.name, inspect.Parameter.POSITIONAL_OR_KEYWORD)
            if argument.has_default_value():
                parameter = parameter.replace(default=argument.default_value)
            parameters[argument.name] = parameter
        return parameters
    try:
        return dict(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        return {}


def takes_deterministic(policy: Any) -> bool:
    """Tell whether a policy takes the keyword `deterministic`, also inside torch's own wrappers."""
    if not isinstance(policy, torch.nn.Module):
        return "deterministic" in parameters_of(policy)
    return "deterministic" in parameters_of(layers_of(policy)[-1].forward)


def _wrapped_by(layer: Any) -> Any:
    """Return what a wrapper passes its calls on to, or None for anything else."""
    if isinstance(layer, _PARALLEL):
        return layer.module
    if isinstance(layer, torch.nn.Module):
        # What torch.compile returns holds the module under this name.
        return dict(layer._modules.items()).get("_orig_mod")
    if isinstance(layer, functools.partial):
        return layer.func
    return getattr(layer, "__self__", getattr(layer, "__wrapped__", None))
