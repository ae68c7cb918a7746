"""Shares out a run's camera frames, which cost far more than the rest of a recording."""

from collections.abc import Hashable, Sequence
from itertools import zip_longest
from typing import Generic, NamedTuple, TypeVar

Key = TypeVar("Key", bound=Hashable)


class Candidates(NamedTuple, Generic[Key]):
    """One evaluation's recordings, the most informative first."""

    failures: Sequence[Key]
    others: Sequence[Key]


class VideoBudget(Generic[Key]):
    """Chooses the recordings that get camera frames. `limit` is how many in the run do, or None for all."""

    def __init__(self, limit: int | None) -> None:
        self._limit = limit
        self._granted: set[Key] = set()

    @property
    def is_limited(self) -> bool:
        return self._limit is not None

    @property
    def is_open(self) -> bool:
        return self._limit is not None and len(self._granted) < self._limit

    def allows(self, key: Key) -> bool:
        return self._limit is None or key in self._granted

    def share_out(self, evaluations: Sequence[Candidates[Key]], *, are_all: bool) -> None:
        """Give every evaluation's first failure frames before any gets its second.

        Successes get what is left, but only once no evaluation is missing that might fail.
        """
        queues = [[each.failures for each in evaluations]]
        if are_all:
            queues.append([each.others for each in evaluations])
        for queue in queues:
            for rank in zip_longest(*queue):
                for key in rank:
                    if key is not None and self.is_open:
                        self._granted.add(key)
