"""This module replaces the observations of half a batch. Only a policy that mixes rows reacts."""

from dataclasses import dataclass

import numpy as np

from pytest_policyeval.arrays.trees import Array, Mask, Tree, columns, map_leaves


@dataclass(frozen=True)
class Decoys:
    """Decoys are the observations that replace those of the rows that are not `watched`.

    Each is the first observation of one watched row, which is known to be valid.
    """

    watched: Mask
    start: Tree

    @classmethod
    def of(cls, first: Tree, live: Mask) -> "Decoys":
        """Replace the rows that an index or a maximum would pick: the first, the last and the most extreme."""
        table = np.nan_to_num(columns(first, None)[1].astype(float), posinf=0, neginf=0)
        spread = np.ptp(table, axis=0)
        distances = np.abs(table - np.median(table, axis=0)) / np.where(spread > 0, spread, 1)
        extremeness = distances.max(axis=1, initial=0)
        # No distance exceeds 1, so these rows sort last.
        extremeness[[0, -1]] = 2
        extremeness[~live] = 3
        usual = np.argsort(extremeness, kind="stable")[: max(1, int(live.sum()) // 2)]
        watched = np.isin(np.arange(len(live)), usual)
        return cls(watched, map_leaves(lambda leaf: leaf[usual[:1]], first))

    def placed_in(self, observation: Tree) -> Tree:
        """Return the observation with a decoy in each row that is not watched."""

        def replaced(leaf: Array, start: Array) -> Array:
            return np.where(self.watched.reshape(-1, *[1] * (leaf.ndim - 1)), leaf, start)

        return map_leaves(replaced, observation, self.start)
