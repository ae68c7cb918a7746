"""Torch at the policy's edge: devices, conversions, and leaving a module as it was found."""

import functools
import inspect
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch

from ..tasks.trees import Array, Tree, map_leaves


def device_of(module: torch.nn.Module) -> str:
    tensor = next(module.parameters(), next(module.buffers(), None))
    return "cpu" if tensor is None else str(tensor.device)


def copy_for_policy(leaf: Array) -> Any:
    """Return a copy that a policy may change. Text becomes a list of strings."""
    if leaf.dtype == object:
        return leaf.tolist()
    return leaf.copy()


def to_torch(observation: Tree, device: str) -> Tree:
    """New tensors, with floats as float32. Text becomes a list of strings."""
    if device == "cpu" and type(observation) is np.ndarray and observation.dtype.kind == "f":
        return torch.from_numpy(observation.astype(np.float32, order="C"))

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.to(device, torch.float32 if leaf.is_floating_point() else leaf.dtype, copy=True)
        if leaf.dtype == object:
            return leaf.tolist()
        tensor = torch.from_numpy(np.array(leaf, np.float32 if leaf.dtype.kind == "f" else None, order="C"))
        return tensor if device == "cpu" else tensor.to(device)

    return map_leaves(convert, observation)


def to_numpy(action: Any) -> Tree:
    """Arrays in place of tensors and lists. Anything else is left for the action space to refuse."""
    if isinstance(action, torch.Tensor):
        # With nothing to detach or move, forcing would still make a new tensor at each step.
        if action.is_cpu and action.dtype == torch.float32 and not (action.requires_grad or action.is_neg()):
            return action.numpy()
        return (action.float() if action.dtype == torch.bfloat16 else action).numpy(force=True)
    if isinstance(action, dict):
        return {key: to_numpy(value) for key, value in action.items()}
    return action if action is None or isinstance(action, tuple) else np.asarray(action)


def modules_in(policy: Any) -> list[torch.nn.Module]:
    """The modules that a policy is or holds: on itself, in its closure, or as globals that its code names."""
    held: list[Any] = [policy]
    if isinstance(policy, functools.partial):
        held += [policy.func, *policy.args, *policy.keywords.values()]
    for holder in held[:2]:
        held.append(owner := getattr(holder, "__self__", holder))
        if not isinstance(owner, torch.nn.Module):
            held += getattr(owner, "__dict__", {}).values()
        if inspect.isfunction(holder):
            with suppress(ValueError):
                variables = inspect.getclosurevars(holder)
                held += [*variables.nonlocals.values(), *variables.globals.values()]
    return list({id(value): value for value in held if isinstance(value, torch.nn.Module)}.values())


@contextmanager
def evaluating(modules: Iterable[torch.nn.Module]) -> Iterator[None]:
    """Evaluation mode for a block. Modes and buffers come back as they were, so no batch sees another's."""
    roots = list(modules)
    parts = [part for root in roots for part in root.modules()]
    modes = [(part, part.training) for part in parts if hasattr(part, "training")]
    buffers = [
        (part, name, value, value.clone()) for part in parts for name, value in part.named_buffers(recurse=False)
    ]
    try:
        for root in roots:
            # A module from torch.export has its mode built in, and raises.
            with suppress(NotImplementedError):
                root.eval()
        yield
    finally:
        for part, mode in modes:
            part.training = mode
        for part, name, value, saved in buffers:
            if value.shape != saved.shape or not torch.equal(value, saved):
                value.data = saved
            if getattr(part, name) is not value:
                setattr(part, name, value)
