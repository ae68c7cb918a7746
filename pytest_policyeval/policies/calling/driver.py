"""The driver, which calls any policy in one way: numpy observations in, checked numpy actions out."""

import copy
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from pytest_policyeval.arrays.action_spaces import ActionSpace, Continuous
from pytest_policyeval.arrays.random_streams import Stream
from pytest_policyeval.arrays.seeding import seeded_globals
from pytest_policyeval.arrays.trees import Array, Mask, Tree, as_batch, map_leaves, nan_rows, shapes
from pytest_policyeval.base.errors import PolicyEvalError, explain
from pytest_policyeval.policies.calling.state.modules import evaluating
from pytest_policyeval.policies.calling.state.reach import modules_in
from pytest_policyeval.tasks.protocol import Task

from .per_episode import PerEpisode
from .protocol import RowPolicy
from .row_policies import BatchedPolicy, PerEpisodePolicies, checked_values
from .token_usage import Usage
from .torch_modules import to_numpy
from .transforms import Transform, with_nan_in
from .user_callable import CANNOT_SAMPLE, Caller


class Driver:
    """Runs one policy of any kind, a batch of episodes at a time.

    Args:
        policy: A callable, a `PerEpisode` or a `RowPolicy`.
        task: The task, which a `PerEpisode` makes its policies from.
        space: The action space that the policy's actions are checked against.
        chunk: How many steps to run of each `(batch, horizon, dim)` result, or None if the policy
            returns one step's actions.
        sampled: Whether the policy should sample its actions.
        observe: Turns each step's observations into the policy's, also where a chunk is under way.
        act: Turns each step's actions into the task's.
        key_stream: The stream of the policy's JAX keys, if it takes any.
    """

    def __init__(
        self,
        policy: Any,
        task: Task,
        space: ActionSpace,
        *,
        chunk: int | None,
        sampled: bool,
        key_stream: Stream = Stream.POLICY_KEYS,
        observe: Transform | None = None,
        act: Transform | None = None,
    ) -> None:
        self._observe = observe
        self._act = act
        self._transforms = [transform for transform in (observe, act) if transform is not None]
        #: The policy as the user or a loader gave it, followed by its `observe` and `act` functions.
        self.given = (policy, *(transform.function for transform in self._transforms))
        #: Whether the user's code receives the task, and so may depend on it.
        self.is_given_task = isinstance(policy, PerEpisode)
        self._space = space
        self._chunk = chunk
        self._queued_actions: deque[Tree] = deque()
        self._exit_stack = ExitStack()
        self._batch_context: Callable[[], AbstractContextManager[None]]
        if isinstance(policy, PerEpisode):
            policy = PerEpisodePolicies(policy._factory, task, self._exit_stack.enter_context, key_stream)
            self._batch_context = nullcontext
        elif isinstance(policy, RowPolicy):
            self._batch_context = partial(evaluating, modules_in(policy))
        else:
            caller = Caller(policy, sampled, key_stream)
            policy = BatchedPolicy(caller)
            self._batch_context = caller.running
        if sampled and not policy.samples:
            raise PolicyEvalError(CANNOT_SAMPLE)
        policy.deterministic = not sampled
        self._policy: RowPolicy = policy

    def with_policy(self, policy: RowPolicy) -> "Driver":
        """Return a driver of another policy, which shares this one's chunk size, `observe` and `act`."""
        driver = copy.copy(self)
        driver._policy = policy
        driver.given = (policy, *self.given[1:])
        return driver

    def running(self) -> AbstractContextManager[Any]:
        """Return the context manager in which one batch must run."""
        self._exit_stack.enter_context(self._batch_context())
        for transform in self._transforms:
            self._exit_stack.enter_context(transform.running())
        return self._exit_stack

    def reset(self, seeds: Sequence[int]) -> None:
        """Start a batch, with one seed for each row."""
        self._queued_actions.clear()
        #: The duration of each call of the policy in this batch, in seconds.
        self.latencies: list[float] = []
        self._seeds = seeds
        self._stays_on_device = self._chunk is None and all(transform.takes_tensors for transform in self._transforms)
        # Only floats can carry a NaN past `act` without a wait for the device.
        if self._act is not None and not isinstance(self._space, Continuous):
            self._stays_on_device = False
        # What `observe` gave in this step, if the policy then turned out to need arrays.
        self._observed: Tree | None = None
        self._policy.reset(seeds)
        for transform in self._transforms:
            transform.reset(seeds)

    def act(self, observation: Tree, live: Mask) -> Tree:
        """Return the checked actions of the next step. `live` marks the rows that are still running."""
        if self._observed is not None:
            observation, self._observed = self._observed, None
        elif self._observe is not None:
            observation = self._observe(observation)
        action = self._next_action(observation, live)
        if self._act is None:
            return self._space.accept(action, live)
        policy_action = map_leaves(to_numpy, action)
        # NaNs are looked for first, because `act` may write into its argument.
        broken = nan_rows(policy_action)
        action = self._act(policy_action)
        try:
            action = self._space.accept(action, live)
            if broken is not None and (broken & live).any():
                action = with_nan_in(action, broken)
            return action
        except PolicyEvalError as error:
            raise PolicyEvalError(f"through its act function, {error}") from None

    def act_on_device(self, observation: Tree) -> Tree | None:
        """Return unchecked actions as tensors, or None if arrays are needed and `act()` must be called instead."""
        if not self._stays_on_device:
            return None
        if self._observe is not None:
            observation = self._observe.on_device(observation)
        started = time.perf_counter()
        try:
            actions = self._policy.act_on_device(observation)
        except Exception as error:
            self._blame_observe(error, observation)
            raise
        if actions is None:
            if self._observe is not None:
                # It may keep state, so it must not see this step again.
                self._observed = as_batch(map_leaves(to_numpy, observation))
            return None
        self.latencies.append(time.perf_counter() - started)
        if self._act is not None:
            return self._act.on_device_keeping_nan(actions)
        return actions

    def value(self, observation: Tree, live: Mask) -> Array | None:
        """Return each row's value right after the reset, or None if there is no value function."""
        with seeded_globals(0):
            if self._observe is not None:
                observation = self._observe(observation)
                # The first step shows it the same observations again.
                self._observe.reset(self._seeds)
            try:
                values = self._policy.value(observation, live)
            except Exception as error:
                self._blame_observe(error, observation)
                raise
        if values is None:
            return None
        return checked_values(values, len(live))

    def _next_action(self, observation: Tree, live: Mask) -> Tree:
        if self._chunk is None:
            return self._timed_call(observation, live)
        if not self._queued_actions:
            # All rows start together and none restarts, so one queue serves the batch.
            chunk = map_leaves(self._checked_chunk, self._timed_call(observation, live))
            for step in range(self._chunk):
                self._queued_actions.append(map_leaves(itemgetter(np.s_[:, step]), chunk))
        return self._queued_actions.popleft()

    def _timed_call(self, observation: Tree, live: Mask) -> Tree:
        started = time.perf_counter()
        try:
            actions = self._policy.act_on(observation, live)
        except Exception as error:
            self._blame_observe(error, observation)
            raise
        self.latencies.append(time.perf_counter() - started)
        return actions

    def _blame_observe(self, error: Exception, observation: Tree) -> None:
        """Raise an error that says what the policy was really given, if that was not the task's observations."""
        if self._observe is not None:
            raise explain(error, f"its observe function gave it shape {shapes(observation)}") from error

    @property
    def clipped(self) -> Mask | None:
        """The rows whose last action the policy clipped by itself, if it reports them."""
        return self._policy.clipped

    @property
    def trainer_clips(self) -> bool:
        """Whether the policy's trainer clips actions to the task's bounds. This is final once it acts."""
        return self._policy.trainer_clips

    def usage(self) -> Usage:
        """Return the tokens and dollars that the policy has spent in this batch."""
        return self._policy.usage()

    def close(self) -> None:
        """Close the policy's connections."""
        self._policy.close()

    def _checked_chunk(self, leaf: Any) -> Array:
        assert self._chunk is not None
        too_short = np.ndim(leaf) < 2 or leaf.shape[1] < self._chunk
        # Floats of shape (batch, dim) are one step's actions. Only discrete chunks have two axes.
        if too_short or (leaf.ndim == 2 and leaf.dtype.kind == "f"):
            raise PolicyEvalError(
                f"chunk={self._chunk} needs actions of shape (batch, {self._chunk} or more, dim), "
                f"but the policy returned {np.shape(leaf)}."
            )
        return np.array(leaf)
