"""This module captures an episode's steps while it is replayed for a recording."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from pytest_policyeval.arrays.trees import Array, Tree, columns, map_leaves, take, to_host
from pytest_policyeval.rollout.batch.base import Batch, Observer
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.tasks.mujoco_common.poses import read_pose

from .arrows import PushArrow, push_arrows
from .shapes import copy_to_show

# A longer episode keeps only every nth step, and its last.
_MAX_SAMPLES = 2_000


@dataclass
class Capture:
    """A capture holds samples of one episode.

    Attributes:
        steps: The steps that were sampled. The first is 0, the start.
        observations: The flattened observation at each sampled step.
        actions: The flattened action at each sampled step. It is empty at the start.
        rewards: The reward at each sampled step. It is NaN at the start.
        poses: The pose at each sampled step, for MuJoCo only.
        model: The MuJoCo model that the poses belong to, or None for another simulator.
        step_inputs: For every step, the action and any adversary's disturbance. A simulator other
            than MuJoCo is rendered by applying these again.
        action_names: The name of each column of an action.
        signals: The traced values by name, with a row for each of `steps[1:]`.
        pushes: The episode's pushes.
    """

    steps: list[int] = field(default_factory=list)
    observations: list[Array] = field(default_factory=list)
    actions: list[Array] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    poses: list[Array] = field(default_factory=list)
    model: Any = None
    step_inputs: list[tuple[Tree, ...]] = field(default_factory=list)
    action_names: list[str] = field(default_factory=list)
    signals: dict[str, Array] = field(default_factory=dict)
    pushes: list[PushArrow] = field(default_factory=list)


class CapturedEpisode(NamedTuple):
    """A captured episode is an episode's result, with the capture of its replay."""

    row: EpisodeResult
    capture: Capture


class CaptureObserver(Observer):
    """A capture observer fills a `Capture` for some rows of a batch as the batch runs.

    Args:
        lengths: For each row to capture, the number of steps that its episode should take.
    """

    def __init__(self, lengths: Mapping[int, int]) -> None:
        self._strides = {row: max(1, math.ceil(steps / _MAX_SAMPLES)) for row, steps in lengths.items()}
        self.captures = {row: Capture() for row in lengths}

    def started(self, batch: Batch) -> None:
        """Sample the start of each episode."""
        for row, capture in self.captures.items():
            capture.pushes = push_arrows(batch, row)
            self._sample(batch, row, np.empty(0), math.nan)

    def stepped(self, batch: Batch, action: Tree, disturbance: Tree | None, reward: Array) -> None:
        """Sample each episode that is due a sample or has just ended."""
        action, disturbance, reward = to_host((action, disturbance, reward))
        inputs: tuple[Tree, ...] = (action,)
        if disturbance is not None:
            inputs = (action, disturbance)
        for row, capture in self.captures.items():
            if batch.steps_of(row) < batch.step:
                # The episode ended at an earlier step.
                continue
            if not capture.poses:
                capture.step_inputs.append(map_leaves(np.copy, take(inputs, row)))
            if batch.step % self._strides[row] == 0 or not batch.live[row]:
                own_action = take(action, slice(row, row + 1))
                if not capture.action_names:
                    capture.action_names, _ = columns(own_action, "action")
                self._sample(batch, row, _flatten(own_action), float(reward[row]))

    def _sample(self, batch: Batch, row: int, action: Array, reward: float) -> None:
        capture = self.captures[row]
        capture.steps.append(batch.step)
        capture.observations.append(_flatten(take(batch.observation, slice(row, row + 1))))
        capture.actions.append(action)
        capture.rewards.append(reward)
        scene = batch.simulation.scene(row)
        if scene is None:
            return
        model, data = scene
        pose = read_pose(model, data)
        if capture.poses and not np.isfinite(pose).all():
            # The simulation diverged, so the robot is shown where it last was.
            pose = capture.poses[-1]
        capture.poses.append(pose)
        if capture.model is None or not batch.live[row]:
            capture.model = copy_to_show(model)


def _flatten(one_row: Tree) -> Array:
    """Return the values of a batch of one as a vector of floats."""
    _, values = columns(one_row, None)
    vector: Array = values[0].astype(float)
    return vector


def evenly_spaced(count: int, limit: int) -> list[int]:
    """Return up to `limit` evenly spaced indices below `count`, with the first and the last."""
    return sorted({round(index) for index in np.linspace(0, count - 1, min(count, limit))})
