"""Sharing one evaluation among the ranks of `torch.distributed`."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ..policies.torch_policy import evaluating
from ..records.errors import PolicyEvalError

_Value = TypeVar("_Value")


class Ranks:
    """Outside a process group, this is one rank."""

    def __init__(self, enabled: bool) -> None:
        grouped = enabled and dist.is_available() and dist.is_initialized()
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if grouped else (0, 1)
        self.on_this_machine = int(os.environ.get("LOCAL_WORLD_SIZE", self.size)) if grouped else 1

    def gather(self, work: Callable[[], _Value]) -> list[_Value]:
        """Every rank's result. An error on one is raised on all, so that none waits for ever."""
        if self.size == 1:
            return [work()]
        try:
            mine: tuple[Any, str | None] = (work(), None)
        except Exception as error:
            mine = (None, f"on rank {self.rank}, {error}")
        everyone: list[Any] = [None] * self.size
        dist.all_gather_object(everyone, mine)
        if errors := [error for _, error in everyone if error is not None]:
            raise PolicyEvalError(errors[0])
        return [value for value, _ in everyone]

    @contextmanager
    def replica(self, policy: object) -> Iterator[object]:
        """The same policy on every rank, with no communication in its forward pass."""
        if isinstance(policy, torch.nn.parallel.DistributedDataParallel):
            policy = policy.module
        if self.size == 1 or not isinstance(policy, torch.nn.Module):
            yield policy
            return
        # Each rank has batch-norm statistics of its own. Rank 0's are those that get saved.
        shared = [[buffer.cpu() for buffer in policy.buffers()] if self.rank == 0 else []]
        dist.broadcast_object_list(shared, src=0)
        with evaluating([policy]):
            with torch.no_grad():
                for buffer, value in zip(policy.buffers(), shared[0], strict=True):
                    buffer.copy_(value)
            yield policy
