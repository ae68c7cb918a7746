"""A user's callable, whatever its kind of array, its reset and its way of sampling."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from pytest_policyeval.arrays.seeding import SavedGlobals
from pytest_policyeval.arrays.trees import Tree, map_leaves
from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.policies.calling.state.modules import SavedBuffers, evaluating, refuse_late_modules
from pytest_policyeval.policies.calling.state.reach import Reach, is_a
from pytest_policyeval.policies.calling.state.resets import Resets

from .protocol import DrivenPolicy
from .signatures import takes_deterministic
from .token_usage import Usage, read_usage
from .torch_modules import copy_for_policy, device_of, input_dtypes, to_numpy, to_torch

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
        # The object behind a bound method or a partial, which has the value() and the usage().
        inner = policy.func if isinstance(policy, functools.partial) else policy
        self._owner = getattr(inner, "__self__", inner)
        self._sampled = sampled
        self.device = device_of(policy) if isinstance(policy, torch.nn.Module) else None
        self._keywords = {"deterministic": not sampled} if takes_deterministic(policy) else {}
        self.resets = Resets(policy)
        self._driven = _driven_policies(Reach(policy))
        # The types of float that it has not yet refused. It is given the first.
        self._dtypes = [torch.float32]
        if isinstance(self._owner, torch.nn.Module):
            self._dtypes = input_dtypes(self._owner)

    @property
    def trainer_clips(self) -> bool:
        """Whether the trainers of the loaded policies that it wraps, if any, clip actions."""
        return all(policy._trainer_clips for policy in self._driven)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Wrap one batch, in which every module that the policy can reach is in evaluation mode."""
        reach = Reach(self.policy)
        self._modules = [found.value for found in reach.modules()]
        self.resets.begin(reach)
        with evaluating(self._modules):
            try:
                yield
                self.resets.finish()
            finally:
                # These hold their own modules in evaluation mode until their batch is ended.
                for policy in _driven_policies(reach):
                    policy.reset()

    def reset(self, seeds: Any) -> None:
        self._seeds, self._fresh, self._needs_gradients = seeds, True, False
        self._before_reset = None
        if self.resets.undecided or len(self._dtypes) > 1:
            self._before_reset = SavedBuffers(self._modules), SavedGlobals()
        before = Usage()
        # Before its first reset, a policy may have no totals to report.
        with suppress(AttributeError):
            before = self._used()
        self.resets.reset(seeds)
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

    def value(self, observation: Tree) -> Any:
        function: Any = getattr(self._owner, "value", None)
        # A layer of that name is more often a head that takes features.
        if not callable(function) or isinstance(function, torch.nn.Module):
            return None
        device = device_of(self._owner) if isinstance(self._owner, torch.nn.Module) else None
        value = self._first_call(lambda: function(self._given(observation, device)))
        if value is not None:
            # A recurrent policy has taken a step.
            self.reset(self._seeds)
        return to_numpy(value)

    def __call__(self, observation: Tree) -> Tree:
        return to_numpy(self.answer(observation))

    def answer(self, observation: Tree) -> Any:
        if self._fresh:
            action = self._first_call(lambda: self._call_with_gradients_if_needed(observation))
            refuse_late_modules(self.policy, self._modules)
            self._fresh = False
        else:
            action = self._call(observation)
        if isinstance(action, torch.distributions.Distribution):
            action = action.sample() if self._sampled else _most_likely(action)
        elif self._sampled and not self._keywords:
            raise PolicyEvalError(CANNOT_SAMPLE)
        return action

    def _first_call(self, call: Callable[[], Any]) -> Any:
        """Make a batch's first call, and make it again as long as it shows something new that the policy needs."""
        if self._before_reset is None:
            return call()
        buffers, generators = self._before_reset
        dtypes = self._dtypes
        while True:
            try:
                answer = call()
            except Exception as error:
                if len(self._dtypes) > 1:
                    self._dtypes = self._dtypes[1:]
                elif self.resets.learn_from_error(error):
                    self._dtypes = dtypes
                else:
                    self._dtypes = dtypes
                    raise
            else:
                if not self.resets.learn_from_changes():
                    return answer
            # Later batches know all this from their start, and this one must run just as they do.
            buffers.restore()
            generators.restore()
            self.reset(self._seeds)

    def _call_with_gradients_if_needed(self, observation: Tree) -> Any:
        try:
            return self._call(observation)
        except RuntimeError as error:
            if "does not require grad" not in str(error):
                raise
        # Found out anew in each batch, so that every batch draws the same random numbers on any worker.
        self.reset(self._seeds)
        self._needs_gradients = True
        return self._call(observation)

    def _call(self, observation: Tree) -> Any:
        given = self._given(observation, self.device)
        if not self._needs_gradients:
            return self.policy(given, **self._keywords)
        with torch.enable_grad():
            return self.policy(given, **self._keywords)

    def _given(self, observation: Tree, device: str | None) -> Tree:
        if device is None:
            return map_leaves(copy_for_policy, observation)
        return to_torch(observation, device, self._dtypes[0])


def _driven_policies(reach: Reach) -> list[DrivenPolicy]:
    return [found.value for found in reach.objects if is_a(found.value, DrivenPolicy)]


def _most_likely(distribution: Any) -> Any:
    """The mode; through a transform such as tanh, the transformed mode, as trainers act."""
    if not isinstance(distribution, torch.distributions.TransformedDistribution):
        return distribution.mode
    action = _most_likely(distribution.base_dist)
    for transform in distribution.transforms:
        action = transform(action)
    return action
