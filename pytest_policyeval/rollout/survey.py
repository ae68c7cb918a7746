"""Notes how a batch's episodes start, and which observation columns never change."""

from array import array

import numpy as np

from ..policies.driver import Driver
from ..records.survey import Quantity, Survey
from ..tasks.trees import Array, Tree, columns
from .loop import Batch, Observer

_MOST_STARTS = 96


class Surveyor(Observer):
    def started(self, batch: Batch) -> None:
        self._rows = np.array(batch.rows)
        names, values = columns(batch.observation, "observation")
        values = values[self._rows]
        starts = {name: each[self._rows] for name, each in batch.simulation.starting_conditions().items()}
        starts = starts or {Quantity(name): values[:, index] for index, name in enumerate(names)}
        self._starts = {name: array("f", each) for name, each in list(starts.items())[:_MOST_STARTS]}
        self._names, self._first = names, values[0]
        self._constant: Array = np.flatnonzero((values == values[0]).all(axis=0))

    def stepped(self, batch: Batch, action: Tree, reward: Array) -> None:
        # After a step or two, there is usually none left to watch.
        if len(self._constant):
            values = columns(batch.observation, None)[1][:, self._constant][self._rows]
            self._constant = self._constant[(values == self._first[self._constant]).all(axis=0)]

    def survey(self, wall_s: float, driver: Driver) -> Survey:
        constants = {self._names[index]: float(self._first[index]) for index in self._constant}
        return Survey(self._starts, constants, wall_s, array("f", driver.latencies), dict(driver.usage()))
