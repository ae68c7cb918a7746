"""Notes how a batch's episodes start, which observation columns never change, and the task's notices."""

from array import array
from typing import Any

import numpy as np

from pytest_policyeval.arrays.trees import Array, Tree, columns, map_leaves, to_host
from pytest_policyeval.policies.calling.driver import Driver
from pytest_policyeval.rollout.batch.base import Batch, Observer
from pytest_policyeval.rollout.batch.device import DeviceBatch
from pytest_policyeval.schema.diagnostics import BatchDiagnostics, Quantity

_MOST_STARTS = 96


class DiagnosticsObserver(Observer):
    """Gathers a batch's `BatchDiagnostics` as it runs."""

    def started(self, batch: Batch) -> None:
        self._simulation = batch.simulation
        self._rows = np.array(batch.rows)
        names, values = columns(batch.observation, "observation")
        values = values[self._rows]
        starts = {name: each[self._rows] for name, each in batch.simulation.starting_conditions().items()}
        starts = starts or {Quantity(name): values[:, index] for index, name in enumerate(names)}
        self._starts = {name: array("f", each) for name, each in list(starts.items())[:_MOST_STARTS]}
        self._names, self._first = names, values[0]
        self._constant: Array = np.flatnonzero((values == values[0]).all(axis=0))
        # On a device, what has changed is noted there and read at the end.
        self._tensors: Tree = None
        if isinstance(batch, DeviceBatch):
            self._tensors = batch.tensors
            self._moved = map_leaves(_moved, batch.tensors, batch.tensors)

    def stepped(self, batch: Batch, action: Tree, disturbance: Tree | None, reward: Array) -> None:
        # After a step or two, there is usually none left to watch.
        if not len(self._constant):
            return
        if isinstance(batch, DeviceBatch):
            self._moved = map_leaves(_moved, batch.tensors, self._tensors, self._moved)
        else:
            values = columns(batch.observation, None)[1][:, self._constant][self._rows]
            self._constant = self._constant[(values == self._first[self._constant]).all(axis=0)]

    def diagnostics(self, wall_s: float, driver: Driver) -> BatchDiagnostics:
        if self._tensors is not None:
            moved = columns(to_host(self._moved), None)[1][self._rows].any(axis=0)
            self._constant = self._constant[~moved[self._constant]]
        constants = {self._names[index]: float(self._first[index]) for index in self._constant}
        latencies, notices = array("f", driver.latencies), tuple(self._simulation.notices())
        return BatchDiagnostics(self._starts, constants, wall_s, latencies, dict(driver.usage()), notices=notices)


def _moved(now: Any, first: Any, before: Any = False) -> Any:
    """Return where a tensor has ever left its first value. Text stays as it is, so that it has no columns here."""
    if isinstance(now, np.ndarray):
        return now
    return (now != first) | before
