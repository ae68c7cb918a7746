"""Calling any policy in one way: numpy observations in, checked numpy actions out."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

import numpy as np

from pytest_policyeval.arrays.action_spaces import ActionSpace
from pytest_policyeval.arrays.seeding import seeded_globals
from pytest_policyeval.arrays.trees import Array, Mask, Tree, map_leaves, take
from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.policies.calling.state.modules import evaluating
from pytest_policyeval.policies.calling.state.reach import modules_in
from pytest_policyeval.tasks.protocol import Task

from .per_episode import PerEpisode
from .protocol import DrivenPolicy, RowPolicy, gather
from .token_usage import Usage
from .user_callable import CANNOT_SAMPLE, Caller


class _Batched(RowPolicy):
    samples = True

    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self.trainer_clips = caller.trainer_clips

    def reset(self, seeds: Sequence[int]) -> None:
        self._caller.reset(np.array(seeds))

    def act_on(self, observation: Tree, live: Mask) -> Tree:
        return self._caller(observation)

    def act_on_device(self, observation: Tree) -> Tree | None:
        if self._caller.device is None:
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
        self._acted = False
        self._callers: dict[int, Caller] = {}

    def act_on(self, observation: Tree, live: Mask) -> Tree:
        first_step = not self._acted
        self._acted = True
        actions = gather(live, lambda row: self._caller(row)(map_leaves(_as_array, take(observation, row))))
        if first_step:
            self._refuse_shared_state()
        return actions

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

    def _caller(self, row: int) -> Caller:
        if row not in self._callers:
            caller = Caller(self._factory(self._task), not self.deterministic)
            if hasattr(caller.policy, "reset") and any(c.policy is caller.policy for c in self._callers.values()):
                raise PolicyEvalError("PerEpisode's function returned the same policy twice. It must make a new one.")
            self._enter(caller.running())
            caller.reset(self._seeds[row])
            self._callers[row] = caller
            self.trainer_clips = caller.trainer_clips
        return self._callers[row]

    def _refuse_shared_state(self) -> None:
        seen = set()
        for caller in self._callers.values():
            for part in caller.resets.stateful:
                # A loaded policy is reset whether or not it keeps any state.
                if id(part) in seen and not isinstance(part, DrivenPolicy):
                    raise PolicyEvalError(
                        f"the policies from PerEpisode's function share one {type(part).__name__}, which has a reset, "
                        "so its episodes would share its state. Make a new one inside the function."
                    )
                seen.add(id(part))


class Driver:
    def __init__(self, policy: Any, task: Task, space: ActionSpace, *, chunk: int | None, sampled: bool) -> None:
        #: The policy as the user or a loader gave it.
        self.given = policy
        self.is_given_task = isinstance(policy, PerEpisode)
        self._space = space
        self._chunk = chunk
        self._queue: deque[Tree] = deque()
        self._stack = ExitStack()
        self._wrap_batch: Callable[[], AbstractContextManager[None]]
        if isinstance(policy, PerEpisode):
            policy = _OneForEach(policy._factory, task, self._stack.enter_context)
            self._wrap_batch = nullcontext
        elif isinstance(policy, RowPolicy):
            self._wrap_batch = partial(evaluating, modules_in(policy))
        else:
            caller = Caller(policy, sampled)
            policy = _Batched(caller)
            self._wrap_batch = caller.running
        if sampled and not policy.samples:
            raise PolicyEvalError(CANNOT_SAMPLE)
        policy.deterministic = not sampled
        self._policy: RowPolicy = policy

    def running(self) -> AbstractContextManager[Any]:
        """Wraps one batch."""
        self._stack.enter_context(self._wrap_batch())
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

    @property
    def trainer_clips(self) -> bool:
        """Whether the policy's trainer clips its actions to the task's bounds. It is certain once the policy acts."""
        return self._policy.trainer_clips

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


def _as_array(leaf: Any) -> Array:
    return np.asarray(leaf, object if isinstance(leaf, str) else None)
