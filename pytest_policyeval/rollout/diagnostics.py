"""This module notes how episodes start, and which observation columns never change."""

from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

from pytest_policyeval.arrays.trees import Array, Tree, columns, map_leaves, to_host
from pytest_policyeval.policies.calling.driver import Driver
from pytest_policyeval.rollout.batch.base import Batch, Observer
from pytest_policyeval.rollout.batch.device import DeviceBatch
from pytest_policyeval.schema.diagnostics import BatchDiagnostics, Quantity

_MAX_START_QUANTITIES = 96


class DiagnosticsObserver(Observer):
    """This observer gathers a batch's `BatchDiagnostics` as it runs."""

    def started(self, batch: Batch) -> None:
        self._simulation = batch.simulation
        self._rows = np.array(batch.rows)
        names, values = columns(batch.observation, "observation")
        values = values[self._rows]
        starts = {name: each[self._rows] for name, each in batch.simulation.starting_conditions().items()}
        self._start_sums = {}
        if starts:
            # A goal may show only here.
            self._start_sums["checksum of the first observation"] = _weighted_sums(values)
        else:
            starts = {Quantity(name): values[:, index] for index, name in enumerate(names)}
        kept = list(starts.items())[:_MAX_START_QUANTITIES]
        self._starts = {name: array("f", each) for name, each in kept}
        if left_out := list(starts.values())[_MAX_START_QUANTITIES:]:
            self._start_sums["checksum of the other values"] = _weighted_sums(np.stack(left_out, axis=1))
        self._names = names
        self._first_values = values[0]
        self._constant_columns: Array = np.flatnonzero((values == values[0]).all(axis=0))
        self._watched_bytes = b""
        # On a device, what has changed is noted there and read at the end.
        self._first_tensors: Tree = None
        if isinstance(batch, DeviceBatch):
            self._first_tensors = batch.tensors
            self._changed = map_leaves(_changed, batch.tensors, batch.tensors)

    def stepped(self, batch: Batch, action: Tree, disturbance: Tree | None, reward: Array) -> None:
        # After a step or two, there is usually no constant column left to watch.
        if not len(self._constant_columns):
            return
        if isinstance(batch, DeviceBatch):
            self._changed = map_leaves(_changed, batch.tensors, self._first_tensors, self._changed)
        else:
            self._drop_changed_columns(batch.observation)

    def _drop_changed_columns(self, observation: Tree) -> None:
        watched = self._constant_columns
        _, values = columns(observation, None)
        values = values.take(watched, axis=1)
        # Comparing bytes is the faster way to see that nothing has changed.
        as_bytes = values.tobytes()
        if as_bytes != self._watched_bytes:
            unchanged = values[self._rows] == self._first_values[watched]
            self._constant_columns = watched[unchanged.all(axis=0)]
            self._watched_bytes = as_bytes

    def diagnostics(self, wall_s: float, driver: Driver) -> BatchDiagnostics:
        """Return the diagnostics of the finished batch.

        Args:
            wall_s: How long the batch took, in seconds.
            driver: The driver of the policy that ran it.
        """
        if self._first_tensors is not None:
            _, changed = columns(to_host(self._changed), None)
            ever_changed = changed[self._rows].any(axis=0)
            self._constant_columns = self._constant_columns[~ever_changed[self._constant_columns]]
        constants = {self._names[index]: float(self._first_values[index]) for index in self._constant_columns}
        return BatchDiagnostics(
            starts=self._starts,
            constants=constants,
            wall_s=wall_s,
            latencies=array("f", driver.latencies),
            notices=tuple(self._simulation.notices()),
            usage=dict(driver.usage()),
            reads_numbers=getattr(self._simulation, "reads_numbers", False),
            start_sums=self._start_sums,
        )


def _weighted_sums(table: Array) -> Sequence[float]:
    """Return a number for each row that changes with any of its values, and hardly with their rounding."""
    # No two weights are alike, so values that change places show too.
    weights = 1 + np.sin(np.arange(table.shape[1])) / 2
    with np.errstate(all="ignore"):
        return array("f", (table * weights).sum(axis=1))


def _changed(now: Any, first: Any, before: Any = False) -> Any:
    """Return where a tensor has ever differed from its first value."""
    if isinstance(now, np.ndarray):
        # Text stays as it is, so that it has no columns here either.
        return now
    return (now != first) | before
