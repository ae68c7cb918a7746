"""Calling a user's policy, whatever its kind of array, its reset and its way of sampling."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from pytest_policyeval.arrays.random_streams import Stream
from pytest_policyeval.arrays.seeding import SavedGlobals
from pytest_policyeval.arrays.trees import Tree, map_leaves
from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.policies.calling.state.modules import SavedBuffers, evaluating, refuse_late_modules
from pytest_policyeval.policies.calling.state.reach import Reach, is_a
from pytest_policyeval.policies.calling.state.resets import Resets

from .jax_keys import JaxKeys, takes_keys
from .protocol import DrivenPolicy
from .signatures import takes_deterministic
from .token_usage import Usage, read_usage
from .torch_modules import copy_for_policy, device_of, input_dtypes, to_numpy, to_torch

CANNOT_SAMPLE = (
    "it has no way to sample, so --policy-actions=sampled would report deterministic actions as sampled. "
    "A policy of your own can take a deterministic keyword, or return a torch distribution."
)


class Caller:
    """Calls a user's callable, which may act on a batch or on a single episode.

    Args:
        policy: A function, a torch module or another callable.
        sampled: Whether it should sample its actions.
        key_stream: The stream of its JAX keys, if it takes any.
        key_part: Which of that stream's keys it gets. See `JaxKeys`.
    """

    def __init__(self, policy: Any, sampled: bool, key_stream: Stream = Stream.POLICY_KEYS, key_part: int = 0) -> None:
        if not callable(policy):
            raise PolicyEvalError(
                f"a policy is a callable from observations to actions, not a {type(policy).__name__}."
            )
        self.policy = policy
        self._owner = _owner_of(policy)
        self._sampled = sampled
        #: The device of a torch module. It is None for any other callable, which is given arrays.
        self.device = _module_device(policy)
        self._keywords: dict[str, bool] = {}
        if takes_deterministic(policy):
            self._keywords["deterministic"] = not sampled
        self._keys = None
        if takes_keys(policy):
            self._keys = JaxKeys(key_stream, key_part)
        self.resets = Resets(policy)
        self._driven = _driven_policies(Reach(policy))
        # The float dtypes that the policy has not yet refused. It is given the first.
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
        """Start a batch. `seeds` is an array with one for each row, or one number for a single episode."""
        self._seeds = seeds
        if self._keys is not None:
            self._keys.reset(seeds)
        self._is_first_call = True
        self._needs_gradients = False
        self._state_before_reset = None
        if self.resets.undecided or len(self._dtypes) > 1:
            # The first call may have to be made again.
            self._state_before_reset = SavedBuffers(self._modules), SavedGlobals()
        before = Usage()
        # Before its first reset, a policy may have no totals to report.
        with suppress(AttributeError):
            before = self._usage_totals()
        self.resets.reset(seeds)
        # Tokens that a planner spends in its reset count. If the totals fell, the reset zeroed them.
        after = self._usage_totals()
        self._usage_at_reset = before
        if sum(after.values()) < sum(before.values()):
            self._usage_at_reset = Usage()

    def usage(self) -> Usage:
        """Return the usage since the reset. The policy's own `usage()` gives running totals."""
        used = self._usage_totals()
        if any(amount and key not in used for key, amount in self._usage_at_reset.items()):
            raise PolicyEvalError(
                "usage() changed its model, so its running totals cannot be split between the two. "
                "Report one model, or give dollars and leave the model out."
            )
        used.subtract(self._usage_at_reset)
        return used

    def _usage_totals(self) -> Usage:
        report = getattr(self._owner, "usage", None)
        if not callable(report):
            return Usage()
        return read_usage(report())

    def value(self, observation: Tree) -> Any:
        """Return the result of the policy's `value()`, or None if it has no such method."""
        function: Any = getattr(self._owner, "value", None)
        # A layer of that name is more often a head that takes features.
        if not callable(function) or isinstance(function, torch.nn.Module):
            return None
        device = _module_device(self._owner)
        value = self._first_call(lambda: function(self._convert(observation, device)))
        if value is not None:
            # The call has advanced the hidden state of a recurrent policy.
            self.reset(self._seeds)
        return to_numpy(value)

    def __call__(self, observation: Tree) -> Tree:
        return to_numpy(self.raw_action(observation))

    def raw_action(self, observation: Tree) -> Any:
        """Return the policy's action without converting it to numpy."""
        if self._is_first_call:
            action = self._first_call(lambda: self._call_with_gradients_if_needed(observation))
            refuse_late_modules(self.policy, self._modules)
            self._is_first_call = False
        else:
            action = self._call(observation)
        if isinstance(action, torch.distributions.Distribution):
            if self._sampled:
                return action.sample()
            return _most_likely(action)
        if self._sampled and not self._keywords:
            raise PolicyEvalError(CANNOT_SAMPLE)
        return action

    def _first_call(self, call: Callable[[], Any]) -> Any:
        """Make a batch's first call, and repeat it while it shows a need for another dtype or reset."""
        if self._state_before_reset is None:
            return call()
        buffers, generators = self._state_before_reset
        all_dtypes = self._dtypes
        # An object may be shared with an observe function. What that has just stored there must not be reset.
        self.resets.learn_from_changes()
        while True:
            try:
                result = call()
            except Exception as error:
                if len(self._dtypes) > 1:
                    self._dtypes = self._dtypes[1:]
                else:
                    # No dtype helped, so the cause may be an inner object that was never reset.
                    found_reset = self.resets.learn_from_error(error)
                    self._dtypes = all_dtypes
                    if not found_reset:
                        raise
            else:
                if not self.resets.learn_from_changes():
                    return result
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
        # Each batch finds this out anew, so that it draws the same random numbers on any worker.
        self.reset(self._seeds)
        self._needs_gradients = True
        return self._call(observation)

    def _call(self, observation: Tree) -> Any:
        converted = self._convert(observation, self.device)
        keywords = self._keywords
        if self._keys is not None:
            keywords = {**keywords, "keys": self._keys.next()}
        if not self._needs_gradients:
            return self.policy(converted, **keywords)
        with torch.enable_grad():
            return self.policy(converted, **keywords)

    def _convert(self, observation: Tree, device: str | None) -> Tree:
        if device is None:
            return map_leaves(copy_for_policy, observation)
        return to_torch(observation, device, self._dtypes[0])


def _owner_of(policy: Any) -> Any:
    """Return the object behind a bound method or a partial, which has `value()` and `usage()`."""
    if isinstance(policy, functools.partial):
        policy = policy.func
    return getattr(policy, "__self__", policy)


def _module_device(policy: Any) -> str | None:
    if isinstance(policy, torch.nn.Module):
        return device_of(policy)
    return None


def _driven_policies(reach: Reach) -> list[DrivenPolicy]:
    return [found.value for found in reach.objects if is_a(found.value, DrivenPolicy)]


def _most_likely(distribution: Any) -> Any:
    """Return the mode. Under a transform such as tanh, transform the base's mode, as trainers do."""
    if not isinstance(distribution, torch.distributions.TransformedDistribution):
        return distribution.mode
    action = _most_likely(distribution.base_dist)
    for transform in distribution.transforms:
        action = transform(action)
    return action
