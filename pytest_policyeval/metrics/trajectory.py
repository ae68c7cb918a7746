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
class HardwareSeries:
    """What `hardware=True` measures of the robot. Each has a value for every action."""

    # The largest over the action's substeps: of the net contact force on any one body, in newtons,
    # and of any torque that was asked for, over its limit.
    body_forces: Floats
    torque_ratios: Floats
    # The share of the substeps in which some torque was at its limit.
    saturation: Floats
    # The absolute work of the actuators, in joules.
    work: Floats
    # How far the root body moved in the xy plane, in metres, and the robot's weight, in newtons.
    distances: Floats
    weights: Floats
    # The distance of each action from the one before. The first is 0.
    action_changes: Floats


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
    hardware: HardwareSeries | None = None
