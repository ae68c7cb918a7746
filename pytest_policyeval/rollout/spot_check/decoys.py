"""Other observations for half of a batch's rows, which a policy that mixes rows would react to."""

from dataclasses import dataclass

import numpy as np

from pytest_policyeval.arrays.trees import Array, Mask, Tree, columns, map_leaves


@dataclass(frozen=True)
class Decoys:
    """The rows that are not `watched` show one watched row's start again and again, which is a valid observation."""

    watched: Mask
    start: Tree

    @classmethod
    def of(cls, first: Tree, live: Mask) -> "Decoys":
        """Replace the rows that an index or a maximum would pick: the first, the last and the most extreme."""
        table = np.nan_to_num(columns(first, None)[1].astype(float), posinf=0, neginf=0)
        spread = np.ptp(table, axis=0)
        distances = np.abs(table - np.median(table, axis=0)) / np.where(spread > 0, spread, 1)
        extremeness = distances.max(axis=1, initial=0)
        extremeness[[0, -1]] = 2
        extremeness[~live] = 3
        usual = np.argsort(extremeness, kind="stable")[: max(1, int(live.sum()) // 2)]
        watched = np.isin(np.arange(len(live)), usual)
        return cls(watched, map_leaves(lambda leaf: leaf[usual[:1]], first))

    def placed_in(self, observation: Tree) -> Tree:
        def replaced(leaf: Array, start: Array) -> Array:
            return np.where(self.watched.reshape(-1, *[1] * (leaf.ndim - 1)), leaf, start)

        return map_leaves(replaced, observation, self.start)
