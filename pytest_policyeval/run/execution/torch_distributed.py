"""Sharing one evaluation among the ranks of `torch.distributed`."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.policies.calling.state.modules import evaluating
from pytest_policyeval.policies.calling.state.reach import Reach, Reached

from .timeout import TimedOut

_Value = TypeVar("_Value")
RANKS_DISAGREE = (
    "the ranks disagree on the weights, the task or the arguments. Give every rank the same, seed and gates "
    "included, or let each evaluate its own with distributed=False."
)


class _Share(NamedTuple):
    """What one rank tells the others."""

    step: object
    value: Any
    error: str | None


class Ranks:
    """This process's place among the ranks. Outside a process group, it is the only one."""

    def __init__(self, enabled: bool) -> None:
        self.rank = 0
        self.size = 1
        self.on_this_machine = 1
        self._all_have_failed = False
        if enabled and dist.is_available() and dist.is_initialized():
            self.rank = dist.get_rank()
            self.size = dist.get_world_size()
            self.on_this_machine = int(os.environ.get("LOCAL_WORLD_SIZE", self.size))

    def gather(self, step: object, work: Callable[[], _Value]) -> list[_Value]:
        """Return every rank's result of one step. All ranks raise if one fails, or has come to another step."""
        if self.size == 1:
            return [work()]
        try:
            mine = _Share(step, work(), None)
        except TimedOut:
            mine = _Share(step, None, f"rank {self.rank} timed out. If it is slow and not stuck, raise timeout.")
        except Exception as error:
            mine = _Share(step, None, f"on rank {self.rank}, {error}")
        shares = self._exchange(mine)
        errors = [share.error for share in shares if share.error is not None]
        if any(share.step != step for share in shares):
            errors.append(RANKS_DISAGREE)
        if errors:
            self._all_have_failed = True
            raise PolicyEvalError(errors[0])
        return [share.value for share in shares]

    def agree(self, value: object) -> None:
        """Raise on all ranks unless all have come here with an equal value."""
        self.gather(value, lambda: None)

    @contextmanager
    def ending_together(self) -> Iterator[None]:
        """Tell the other ranks how this one leaves the block, so that none waits for it for ever."""
        try:
            yield
        except Exception as error:
            if self.size > 1 and not self._all_have_failed:
                self._exchange(_Share("failing", None, f"on rank {self.rank}, {error}"))
            raise
        self.agree("ending")

    def _exchange(self, mine: _Share) -> list[_Share]:
        if self._all_have_failed:
            # A gate caught the error. The other ranks have left.
            raise PolicyEvalError(RANKS_DISAGREE)
        everyone: list[Any] = [None] * self.size
        # If the exchange itself breaks, nothing can be told to the others afterwards.
        self._all_have_failed = True
        dist.all_gather_object(everyone, mine)
        self._all_have_failed = False
        return everyone

    @contextmanager
    def replica(self, policy: object) -> Iterator[object]:
        """Yield the same policy on every rank, with no communication in its forward pass."""
        if isinstance(policy, torch.nn.parallel.DistributedDataParallel):
            policy = policy.module
        if self.size == 1:
            yield policy
            return
        modules = Reach(policy).modules()
        buffers = _buffers_by_place(modules)

        def buffers_to_share() -> dict[str, torch.Tensor]:
            if self.rank > 0:
                return {}
            return {key: buffer.cpu() for key, buffer in buffers.items()}

        # Each rank has batch-norm statistics of its own. Rank 0's are those that get saved.
        shared = self.gather("sharing buffers", buffers_to_share)
        with evaluating(found.value for found in modules):
            with torch.no_grad():
                for key, value in shared[0].items():
                    # Rank 0 may hold networks that the others lack, such as an average of the weights.
                    if key in buffers and buffers[key].shape == value.shape:
                        buffers[key].copy_(value)
            yield policy


def _buffers_by_place(modules: list[Reached]) -> dict[str, torch.Tensor]:
    """Name each buffer in a way that is the same on every rank."""
    buffers = {}
    # The arguments of a partial have no names, so several modules may have one path.
    seen: Counter[str] = Counter()
    for found in modules:
        seen[found.path] += 1
        for name, buffer in found.value.named_buffers():
            buffers[f"{found.path} {seen[found.path]} {name}"] = buffer
    return buffers
