"""What a task reports of one episode for its metrics. Whatever it does not declare is None."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class Route:
    """The goal in the xy plane, and the shortest path to it."""

    goal: Floats
    radius: float
    length: float
    # Radians.
    turning: float | None


@dataclass(frozen=True)
class Trajectory:
    # At the start, and after each step.
    positions: Floats | None = None
    headings: Floats | None = None
    # After each step.
    safety_margins: Floats | None = None
    target_margins: Floats | None = None
    contact_forces: Floats | None = None
    stages: Mapping[str, Flags] | None = None
    safety_events: Mapping[str, Flags] | None = None
    vetoed: Flags | None = None
    colliding: Flags | None = None
    route: Route | None = None
