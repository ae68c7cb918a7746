"""A value for each episode of one or more evaluations, and the independent units that those make."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


class Units(NamedTuple):
    """Independent pieces of evidence: episodes, or seeds where several evaluations run each."""

    # For each unit, the sum of its values and how many it has. No unit is empty.
    totals: Floats
    counts: Floats
    # The most values that a unit can have.
    capacity: int


@dataclass(frozen=True)
class Sample:
    # Shape (evaluations, seeds). NaN where an episode has no value.
    values: Floats
    # Whether the evaluations ran the same seeds.
    shared_seeds: bool = True
    # The same shape: the episodes that repeat an earlier one.
    copies: NDArray[np.bool_] | None = None

    @classmethod
    def by_seed(cls, seeded: Iterable[tuple[int, float]]) -> "Sample":
        """Arrange (seed, value) pairs of any evaluations, so that the values of one seed are one unit."""
        columns: dict[int, list[float]] = {}
        for seed, value in seeded:
            columns.setdefault(seed, []).append(value)
        return cls(np.array(list(zip_longest(*columns.values(), fillvalue=np.nan)), np.float64))

    @property
    def is_pooled(self) -> bool:
        return len(self.values) > 1

    @property
    def is_correlated(self) -> bool:
        """Whether episodes may go alike because they have one seed. The seed is then the unit of every test."""
        return self.shared_seeds and self.is_pooled

    @property
    def present(self) -> Floats:
        return self.values[~np.isnan(self.values)]

    @property
    def distinct(self) -> int:
        return len(self.without_copies().present)

    def units(self) -> Units:
        if not self.is_correlated:
            present = self.present
            return Units(present, np.ones(len(present)), 1)
        counts = (~np.isnan(self.values)).sum(axis=0).astype(float)
        totals = np.nansum(self.values, axis=0)
        return Units(totals[counts > 0], counts[counts > 0], len(self.values))

    def with_values(self, values: Floats) -> "Sample":
        return replace(self, values=values)

    def negated(self) -> "Sample":
        return self.with_values(-self.values)

    def without_copies(self) -> "Sample":
        if self.copies is None:
            return self
        return Sample(np.where(self.copies, np.nan, self.values), self.shared_seeds)

    def readings(self) -> list["Sample"]:
        """Return the samples in each of which a claim must hold: all episodes, and the distinct ones.

        Copies are no new evidence. But dropping them alone would flatter a policy whose failures are all alike.
        """
        if self.copies is None or not self.copies.any():
            return [self]
        return [self, self.without_copies()]
