"""An episode as it is replayed for a recording."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pytest_policyeval.arrays.trees import Array, Tree, columns, map_leaves, take, to_host
from pytest_policyeval.rollout.batch.base import Batch, Observer
from pytest_policyeval.tasks.mujoco_common.poses import read_pose

# A longer episode keeps every so many steps, and its last.
MOST_SAMPLES = 2_000


@dataclass
class Capture:
    """`steps[0]` is 0, the start, and the other lists line up with it. The start has no action and no reward."""

    steps: list[int] = field(default_factory=list)
    observations: list[Array] = field(default_factory=list)
    actions: list[Array] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    # With a model, for MuJoCo. Any other simulator is filmed by doing every action again.
    poses: list[Array] = field(default_factory=list)
    model: Any = None
    # For each step: the action, and an adversary's if there is one.
    script: list[tuple[Tree, ...]] = field(default_factory=list)
    action_names: list[str] = field(default_factory=list)
    # Name -> a row for each of steps[1:].
    signals: dict[str, Array] = field(default_factory=dict)


class CaptureObserver(Observer):
    def __init__(self, lengths: Mapping[int, int]) -> None:
        """`lengths` maps each row to tape to the steps that its episode should take."""
        self._strides = {row: max(1, math.ceil(steps / MOST_SAMPLES)) for row, steps in lengths.items()}
        self.takes = {row: Capture() for row in lengths}

    def started(self, batch: Batch) -> None:
        for row in self.takes:
            self._sample(batch, row, np.empty(0), math.nan)

    def stepped(self, batch: Batch, action: Tree, disturbance: Tree | None, reward: Array) -> None:
        action, disturbance, reward = to_host((action, disturbance, reward))
        for row, tape in self.takes.items():
            if batch.steps_of(row) < batch.step:
                continue
            if not tape.poses:
                moves = (action,) if disturbance is None else (action, disturbance)
                tape.script.append(map_leaves(np.copy, take(moves, row)))
            if batch.step % self._strides[row] == 0 or not batch.live[row]:
                names, values = columns(take(action, slice(row, row + 1)), None if tape.action_names else "action")
                tape.action_names = tape.action_names or names
                self._sample(batch, row, values[0].astype(float), float(reward[row]))

    def _sample(self, batch: Batch, row: int, action: Array, reward: float) -> None:
        tape = self.takes[row]
        tape.steps.append(batch.step)
        tape.observations.append(columns(take(batch.observation, slice(row, row + 1)), None)[1][0].astype(float))
        tape.actions.append(action)
        tape.rewards.append(reward)
        if (scene := batch.simulation.scene(row)) is not None:
            pose = read_pose(*scene)
            tape.poses.append(pose if np.isfinite(pose).all() or not tape.poses else tape.poses[-1])
            tape.model = copy.copy(scene[0]) if tape.model is None or not batch.live[row] else tape.model


def spread(count: int, most: int) -> list[int]:
    """Up to `most` evenly spaced indices below `count`, with the first and the last."""
    return sorted({round(index) for index in np.linspace(0, count - 1, min(count, most))})
