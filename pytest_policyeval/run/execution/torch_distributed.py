"""Sharing one evaluation among the ranks of `torch.distributed`."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.policies.calling.state.modules import evaluating
from pytest_policyeval.policies.calling.state.reach import Reach, Reached

from .timeout import TimedOut

_Value = TypeVar("_Value")
RANKS_DISAGREE = (
    "the ranks disagree on the weights, the task or the arguments. Give every rank the same, seed included, "
    "or let each evaluate its own with distributed=False."
)


class Ranks:
    """This process's place among the ranks. Outside a process group, it is the only one."""

    def __init__(self, enabled: bool) -> None:
        self.rank = 0
        self.size = 1
        self.on_this_machine = 1
        if enabled and dist.is_available() and dist.is_initialized():
            self.rank = dist.get_rank()
            self.size = dist.get_world_size()
            self.on_this_machine = int(os.environ.get("LOCAL_WORLD_SIZE", self.size))

    def gather(self, work: Callable[[], _Value]) -> list[_Value]:
        """Return every rank's result. An error on one is raised on all, so that none waits for ever."""
        if self.size == 1:
            return [work()]
        try:
            mine: tuple[Any, str | None] = (work(), None)
        except TimedOut:
            mine = (None, f"rank {self.rank} timed out. If it is slow and not stuck, raise timeout.")
        except Exception as error:
            mine = (None, f"on rank {self.rank}, {error}")
        everyone: list[Any] = [None] * self.size
        dist.all_gather_object(everyone, mine)
        if errors := [error for _, error in everyone if error is not None]:
            raise PolicyEvalError(errors[0])
        return [value for value, _ in everyone]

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
        # Each rank has batch-norm statistics of its own. Rank 0's are those that get saved.
        shared: list[dict[str, torch.Tensor]] = [{}]
        if self.rank == 0:
            shared = [{key: buffer.cpu() for key, buffer in buffers.items()}]
        dist.broadcast_object_list(shared, src=0)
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
