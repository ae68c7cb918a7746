"""Holds what a task reports of one episode for its metrics."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class Route:
    """A navigation goal in the xy plane, and the shortest path to it. Distances are in metres."""

    goal: Floats
    radius: float
    length: float
    # The total turning along the shortest path, in radians.
    turning: float | None


@dataclass(frozen=True)
class Trajectory:
    """The series of one episode. Whatever the task does not declare is None."""

    # These have a value at the start and after each step, in metres and in radians.
    positions: Floats | None = None
    headings: Floats | None = None
    # These have a value after each step. Forces are in newtons.
    safety_margins: Floats | None = None
    target_margins: Floats | None = None
    contact_forces: Floats | None = None
    stages: Mapping[str, Flags] | None = None
    safety_events: Mapping[str, Flags] | None = None
    vetoed: Flags | None = None
    colliding: Flags | None = None
    route: Route | None = None
