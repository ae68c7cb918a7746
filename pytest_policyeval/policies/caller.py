"""A user's callable, whatever its kind of array, its reset and its way of sampling."""

import functools
import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from ..records.errors import PolicyEvalError
from ..tasks.trees import Tree, map_leaves
from .torch_policy import copy_for_policy, device_of, to_numpy, to_torch
from .usage import Usage, read_usage

CANNOT_SAMPLE = (
    "it has no way to sample, so --policy-actions=sampled would report deterministic actions as sampled. "
    "A policy of your own can take a deterministic keyword, or return a torch distribution."
)


class Caller:
    """A user's callable, whether it is for a batch or for one episode."""

    def __init__(self, policy: Any, sampled: bool) -> None:
        if not callable(policy):
            raise PolicyEvalError(
                f"a policy is a callable from observations to actions, not a {type(policy).__name__}."
            )
        self.policy = policy
        # The object behind a bound method or a partial, which has the reset() and the usage().
        inner = policy.func if isinstance(policy, functools.partial) else policy
        self._owner = getattr(inner, "__self__", inner)
        self._sampled = sampled
        self.device = device_of(policy) if isinstance(policy, torch.nn.Module) else None
        function = policy if self.device is None else policy.forward
        self._keywords = {"deterministic": not sampled} if "deterministic" in _parameters(function) else {}

    def reset(self, seeds: Any) -> None:
        self._seeds, self._fresh, self._needs_gradients = seeds, True, False
        reset = getattr(self._owner, "reset", None)
        before = Usage()
        # Before its first reset, a policy may have no totals to report.
        with suppress(AttributeError):
            before = self._used()
        if reset is not None:
            self._reset(reset, seeds)
        # A planner may spend tokens in its reset. Totals that fell there were set back to zero.
        after = self._used()
        zeroed = sum(after.values()) < sum(before.values())
        self._used_before = Usage() if zeroed else before

    def usage(self) -> Usage:
        """Since the reset. The policy's own `usage()` gives running totals."""
        used = self._used()
        if any(amount and key not in used for key, amount in self._used_before.items()):
            raise PolicyEvalError(
                "usage() changed its model, so its running totals cannot be split between the two. "
                "Report one model, or give dollars and leave the model out."
            )
        used.subtract(self._used_before)
        return used

    def _used(self) -> Usage:
        report = getattr(self._owner, "usage", None)
        return read_usage(report()) if callable(report) else Usage()

    def _reset(self, reset: Callable[..., object], seeds: Any) -> None:
        first = next(iter(_parameters(reset).values()), None)
        # An optional parameter of another name, such as rsl_rl's dones, means something else.
        if first is None or first.kind in (first.VAR_POSITIONAL, first.VAR_KEYWORD):
            reset()
        elif first.name in ("seed", "seeds") and first.kind is first.KEYWORD_ONLY:
            reset(**{first.name: seeds})
        elif first.name in ("seed", "seeds") or first.default is first.empty:
            reset(seeds)
        else:
            reset()

    def value(self, observation: Tree) -> Any:
        function: Any = getattr(self._owner, "value", None)
        # A layer of that name is more often a head that takes features.
        if not callable(function) or isinstance(function, torch.nn.Module):
            return None
        device = device_of(self._owner) if isinstance(self._owner, torch.nn.Module) else None
        value = function(map_leaves(copy_for_policy, observation) if device is None else to_torch(observation, device))
        if value is not None:
            # A recurrent policy has taken a step.
            self.reset(self._seeds)
        return to_numpy(value)

    def __call__(self, observation: Tree) -> Tree:
        return to_numpy(self.answer(observation))

    def answer(self, observation: Tree) -> Any:
        try:
            action = self._call(observation)
        except RuntimeError as error:
            if not (self._fresh and "does not require grad" in str(error)):
                raise
            # Found out anew in each batch, so that every batch draws the same random numbers on any worker.
            self.reset(self._seeds)
            self._needs_gradients = True
            action = self._call(observation)
        self._fresh = False
        if isinstance(action, torch.distributions.Distribution):
            action = action.sample() if self._sampled else _most_likely(action)
        elif self._sampled and not self._keywords:
            raise PolicyEvalError(CANNOT_SAMPLE)
        return action

    def _call(self, observation: Tree) -> Any:
        given = map_leaves(copy_for_policy, observation) if self.device is None else to_torch(observation, self.device)
        if not self._needs_gradients:
            return self.policy(given, **self._keywords)
        with torch.enable_grad():
            return self.policy(given, **self._keywords)


def _parameters(function: Any) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        return {}


def _most_likely(distribution: Any) -> Any:
    """The mode; through a transform such as tanh, the transformed mode, as trainers act."""
    if not isinstance(distribution, torch.distributions.TransformedDistribution):
        return distribution.mode
    action = _most_likely(distribution.base_dist)
    for transform in distribution.transforms:
        action = transform(action)
    return action
