"""Calling any policy in one way: numpy observations in, checked numpy actions out."""

import functools
import inspect
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any

import numpy as np
import torch

from ..records.errors import PolicyEvalError
from ..tasks.actions import ActionSpace
from ..tasks.generators import seeded_globals
from ..tasks.simulation import Task
from ..tasks.trees import Array, Mask, Tree, map_leaves, take
from .per_episode import PerEpisode, RowPolicy, gather
from .torch_policy import device_of, evaluating, modules_in, to_numpy, to_torch
from .usage import Usage, read_usage

_CANNOT_SAMPLE = (
    "it has no way to sample, so --policy-actions=sampled would report deterministic actions as sampled. "
    "A policy of your own can take a deterministic keyword, or return a torch distribution."
)


class _Caller:
    """A user's callable, whether it is for a batch or for one episode."""

    def __init__(self, policy: Any, sampled: bool) -> None:
        if not callable(policy):
            raise PolicyEvalError(
                f"a policy is a callable from observations to actions, not a {type(policy).__name__}."
            )
        self._policy = policy
        # The object behind a bound method or a partial, which has the reset() and the usage().
        inner = policy.func if isinstance(policy, functools.partial) else policy
        self._owner = getattr(inner, "__self__", inner)
        self._sampled = sampled
        self._device = device_of(policy) if isinstance(policy, torch.nn.Module) else None
        function = policy if self._device is None else policy.forward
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
        value = function(map_leaves(_copied, observation) if device is None else to_torch(observation, device))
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
            raise PolicyEvalError(_CANNOT_SAMPLE)
        return action

    def _call(self, observation: Tree) -> Any:
        given = map_leaves(_copied, observation) if self._device is None else to_torch(observation, self._device)
        if not self._needs_gradients:
            return self._policy(given, **self._keywords)
        with torch.enable_grad():
            return self._policy(given, **self._keywords)


class _Batched(RowPolicy):
    samples = True

    def __init__(self, caller: _Caller) -> None:
        self._caller = caller

    def reset(self, seeds: Sequence[int]) -> None:
        self._caller.reset(np.array(seeds))

    def act_on(self, observation: Tree, live: Mask) -> Tree:
        return self._caller(observation)

    def act_on_device(self, observation: Tree) -> Tree | None:
        if self._caller._device is None:
            return None
        if (answer := self._caller.answer(observation)) is None:
            raise PolicyEvalError("the policy returned None. Return the actions.")
        return answer

    def value(self, observation: Tree, live: Mask) -> Any:
        return self._caller.value(observation)

    def usage(self) -> Usage:
        return self._caller.usage()


class _OneForEach(RowPolicy):
    samples = True

    def __init__(self, factory: Callable[[Task], Any], task: Task, enter: Callable[[Any], object]) -> None:
        self._factory, self._task, self._enter = factory, task, enter

    def reset(self, seeds: Sequence[int]) -> None:
        self._seeds = seeds
        self._callers: dict[int, _Caller] = {}

    def act_on(self, observation: Tree, live: Mask) -> Tree:
        return gather(live, lambda row: self._caller(row)(map_leaves(_as_array, take(observation, row))))

    def value(self, observation: Tree, live: Mask) -> Any:
        values = np.zeros(len(live))
        for row in np.flatnonzero(live).tolist():
            value = self._caller(row).value(map_leaves(_as_array, take(observation, row)))
            if value is None:
                return None
            values[row] = _values(np.reshape(value, -1), 1)[0]
        return values

    def usage(self) -> Usage:
        total = Usage()
        for caller in self._callers.values():
            total.update(caller.usage())
        return total

    def _caller(self, row: int) -> _Caller:
        if row not in self._callers:
            caller = _Caller(self._factory(self._task), not self.deterministic)
            if hasattr(caller._policy, "reset") and any(c._policy is caller._policy for c in self._callers.values()):
                raise PolicyEvalError("PerEpisode's function returned the same policy twice. It must make a new one.")
            self._enter(evaluating(modules_in(caller._policy)))
            caller.reset(self._seeds[row])
            self._callers[row] = caller
        return self._callers[row]


class Driver:
    def __init__(self, policy: Any, task: Task, space: ActionSpace, *, chunk: int | None, sampled: bool) -> None:
        self._space = space
        self._chunk = chunk
        self._queue: deque[Tree] = deque()
        self._stack = ExitStack()
        self._modules = [] if isinstance(policy, PerEpisode) else modules_in(policy)
        if isinstance(policy, PerEpisode):
            policy = _OneForEach(policy._factory, task, self._stack.enter_context)
        elif not isinstance(policy, RowPolicy):
            policy = _Batched(_Caller(policy, sampled))
        if sampled and not policy.samples:
            raise PolicyEvalError(_CANNOT_SAMPLE)
        policy.deterministic = not sampled
        self._policy: RowPolicy = policy

    def running(self) -> AbstractContextManager[Any]:
        """Wraps one batch."""
        self._stack.enter_context(evaluating(self._modules))
        return self._stack

    def reset(self, seeds: Sequence[int]) -> None:
        self._queue.clear()
        #: Seconds for each call of the policy in this batch.
        self.latencies: list[float] = []
        self._policy.reset(seeds)

    def act(self, observation: Tree, live: Mask) -> Tree:
        if self._chunk is None:
            return self._space.accept(self._timed(observation, live), live)
        if not self._queue:
            # All rows start together and none restarts, so one queue serves the batch.
            answer = map_leaves(self._whole_chunk, self._timed(observation, live))
            self._queue.extend(map_leaves(lambda leaf, k=k: leaf[:, k], answer) for k in range(self._chunk))
        return self._space.accept(self._queue.popleft(), live)

    def act_on_device(self, observation: Tree) -> Tree | None:
        """Unchecked tensors for tensors. None where the policy needs arrays, and `act` is the way."""
        if self._chunk is not None:
            return None
        started = time.perf_counter()
        answer = self._policy.act_on_device(observation)
        if answer is not None:
            self.latencies.append(time.perf_counter() - started)
        return answer

    def value(self, observation: Tree, live: Mask) -> Array | None:
        """Right after the reset: a number for each row, or None if the policy has no value function."""
        with seeded_globals(0):
            values = self._policy.value(observation, live)
        return None if values is None else _values(values, len(live))

    def _timed(self, observation: Tree, live: Mask) -> Tree:
        started = time.perf_counter()
        answer = self._policy.act_on(observation, live)
        self.latencies.append(time.perf_counter() - started)
        return answer

    @property
    def clipped(self) -> Mask | None:
        return self._policy.clipped

    def usage(self) -> Usage:
        return self._policy.usage()

    def close(self) -> None:
        self._policy.close()

    def _whole_chunk(self, leaf: Any) -> Array:
        assert self._chunk is not None
        if np.ndim(leaf) < 2 or leaf.shape[1] < self._chunk or (leaf.ndim == 2 and leaf.dtype.kind == "f"):
            raise PolicyEvalError(
                f"chunk={self._chunk} needs actions of shape (batch, {self._chunk} or more, dim), "
                f"but the policy returned {np.shape(leaf)}."
            )
        return np.array(leaf)


def _values(values: Any, width: int) -> Array:
    if (
        not isinstance(values, np.ndarray)
        or values.dtype.kind not in "fiu"
        or values.shape not in ((width,), (width, 1))
    ):
        found = f"{values.dtype} of shape {values.shape}" if isinstance(values, np.ndarray) else type(values).__name__
        raise PolicyEvalError(
            f"value() returned {found}, but must give one number for each episode, 0 or more where it is safe. "
            "If that method is something else, rename it."
        )
    return values.astype(np.float64).reshape(width)


def _parameters(function: Any) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        return {}


def _copied(leaf: Array) -> Any:
    return leaf.tolist() if leaf.dtype == object else leaf.copy()


def _as_array(leaf: Any) -> Array:
    return np.asarray(leaf, object if isinstance(leaf, str) else None)


def _most_likely(distribution: Any) -> Any:
    """The mode; through a transform such as tanh, the transformed mode, as trainers act."""
    if not isinstance(distribution, torch.distributions.TransformedDistribution):
        return distribution.mode
    action = _most_likely(distribution.base_dist)
    for transform in distribution.transforms:
        action = transform(action)
    return action
