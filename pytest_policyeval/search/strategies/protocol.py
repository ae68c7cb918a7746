"""What a search needs from a strategy."""

from typing import Protocol

from pytest_policyeval.arrays.trees import Array


class Strategy(Protocol):
    """Proposes points, and learns from how they did.

    A point is a row with a share from 0 to 1 for each condition, which stands for a place in its range.
    """

    @property
    def is_ready(self) -> bool:
        """Whether it knows enough to be asked."""

    def ask(self, count: int) -> Array:
        """Return this many points to try."""

    def tell(self, points: Array, scores: Array) -> None:
        """Learn from a whole round. A lower score is nearer to failure, and NaN is no score."""
