"""A value for each episode of one or more evaluations, and the independent units that those make."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


class Units(NamedTuple):
    """The independent units of a sample: its episodes, or its seeds if evaluations share them.

    Attributes:
        totals: The sum of each unit's values.
        counts: How many values each unit has. No unit is empty.
        capacity: The most values that a unit can have.
    """

    totals: Floats
    counts: Floats
    capacity: int


@dataclass(frozen=True)
class Sample:
    """A value for each episode of one or more evaluations.

    Attributes:
        values: An array of shape (evaluations, seeds), with NaN where an episode has no value.
        shared_seeds: Whether the evaluations ran the same seeds.
        copies: A mask of the same shape that marks the episodes that repeat an earlier one.
    """

    values: Floats
    shared_seeds: bool = True
    copies: NDArray[np.bool_] | None = None

    @classmethod
    def by_seed(cls, seeded: Iterable[tuple[int, float]]) -> "Sample":
        """Arrange (seed, value) pairs of any evaluations, so that the values of one seed are one unit."""
        columns: dict[int, list[float]] = {}
        for seed, value in seeded:
            columns.setdefault(seed, []).append(value)
        rows = list(zip_longest(*columns.values(), fillvalue=np.nan))
        return cls(np.array(rows, np.float64))

    @property
    def is_pooled(self) -> bool:
        """Whether the sample holds more than one evaluation."""
        return len(self.values) > 1

    @property
    def is_correlated(self) -> bool:
        """Whether episodes share seeds, and so may be correlated. Tests then count seeds."""
        return self.shared_seeds and self.is_pooled

    @property
    def present(self) -> Floats:
        """The values that are not NaN, as a flat array."""
        return self.values[~np.isnan(self.values)]

    @property
    def distinct(self) -> int:
        """The number of episodes that have a value and are not copies."""
        return len(self.without_copies().present)

    def units(self) -> Units:
        """Group the values into independent units."""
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

    def with_and_without_copies(self) -> list["Sample"]:
        """Return the samples in which a claim must hold: all episodes, and the distinct ones.

        Copies are no new evidence. But testing only the distinct episodes would flatter a policy
        whose failures are all alike.
        """
        if self.copies is None or not self.copies.any():
            return [self]
        return [self, self.without_copies()]
